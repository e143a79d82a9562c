//! MinIO and Azurite, each with an empty bucket `locks`. Their URLs have an endpoint and dummy
//! credentials, so that no client looks for a cloud.

use std::fs;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hmac::{Hmac, Mac};
use rustix::process::Signal;

use crate::curl::curl;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Recipe};
use crate::port::{Port, answers};
use crate::topology::{Topology, Trait};

const USER: &str = "tester";
/// Azure reads it as base64.
const KEY: &str = "dummydummydummydummy";

pub(crate) const MINIO: Product = Product {
    name: "MinIO",
    program: "minio",
    url: |port, _| format!("s3://{USER}:{KEY}@locks?endpoint=http://127.0.0.1:{port}"),
    recipe: minio,
    topologies: &[Topology::single("s3", &[Trait::OneDisk, Trait::Slow])],
};

pub(crate) const AZURITE: Product = Product {
    name: "Azurite",
    program: "azurite-blob",
    url: |port, _| format!("az://{USER}:{KEY}@locks?endpoint=http://127.0.0.1:{port}"),
    recipe: azurite,
    // It saves its data only now and then, so its faults would not be Azure's.
    topologies: &[],
};

fn minio(launchers: &Launchers, kind: Kind, folder: &Path, extra: &[&str]) -> Result<Recipe> {
    fs::create_dir_all(folder.join("data/locks"))?;
    let port = Port::reserve()?;
    let mut command = launchers.command(kind.program());
    command
        .args([
            "server",
            "--address",
            &format!("127.0.0.1:{}", port.number()),
            "--certs-dir",
            "certs",
        ])
        .args(extra)
        .arg("data")
        .envs([("MINIO_ROOT_USER", USER), ("MINIO_ROOT_PASSWORD", KEY)])
        .envs(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"].map(|name| (name, "off")))
        // Otherwise it refuses a folder on the system's own disk.
        .env("MINIO_CI_CD", "on");
    let ready = |port| {
        answers(
            port,
            b"GET /minio/health/cluster HTTP/1.0\r\n\r\n",
            |reply| reply.starts_with(b"HTTP/1.0 200"),
        )
    };
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        ready,
        extras: Extras::default(),
    })
}

fn azurite(launchers: &Launchers, kind: Kind, _: &Path, extra: &[&str]) -> Result<Recipe> {
    let port = Port::reserve()?;
    let mut command = launchers.command(kind.program());
    command
        .args([
            "--blobHost",
            "127.0.0.1",
            "--blobPort",
            &port.number().to_string(),
            "--location",
            ".",
        ])
        .args(["--silent", "--disableTelemetry", "--skipApiVersionCheck"])
        .args(extra)
        .env("AZURITE_ACCOUNTS", format!("{USER}:{KEY}"));
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        ready: |port| {
            answers(port, b"GET / HTTP/1.0\r\n\r\n", |reply| {
                reply.starts_with(b"HTTP/")
            })
        },
        extras: Extras {
            stop_signal: Some(Signal::INT),
            saves_only_when_stopped: true,
            fill: Some(create_container),
            ..Extras::default()
        },
    })
}

fn create_container(port: u16) -> Result<()> {
    let date = httpdate::fmt_http_date(SystemTime::now());
    let headers = [
        format!("x-ms-date:{date}"),
        "x-ms-version:2023-11-03".to_owned(),
    ];
    let signed = format!(
        "PUT{}{}\n/{USER}/{USER}/locks\nrestype:container",
        "\n".repeat(12),
        headers.join("\n")
    );
    let signature = Hmac::<sha2::Sha256>::new_from_slice(&BASE64_STANDARD.decode(KEY)?)?
        .chain_update(signed)
        .finalize();
    let login = format!(
        "Authorization: SharedKey {USER}:{}",
        BASE64_STANDARD.encode(signature.into_bytes())
    );
    let url = format!("http://127.0.0.1:{port}/{USER}/locks?restype=container");
    curl(
        &url,
        &[
            "-X",
            "PUT",
            "-H",
            &headers[0],
            "-H",
            &headers[1],
            "-H",
            &login,
        ],
    )
    .map(drop)
}
