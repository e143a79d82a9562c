//! kube-apiserver on an etcd of its own, with no nodes.
//!
//! It has the namespace `locks`. The user `locker` has the Role from the store's manual there, and
//! nothing else. `viewer` has none yet, and `admin` may do anything. Each one's token is its name.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::curl::curl;
use crate::kind::{Kind, Product};
use crate::launchers::Launchers;
use crate::node::{Extras, Node, Recipe};
use crate::port::Port;
use crate::topology::{Topology, Trait};
use crate::{Authority, etcd};

const MANUAL: &str = include_str!("../../../docs/stores/kubernetes.md");
const USERS: &str = "admin,admin,1,system:masters\nlocker,locker,2\nviewer,viewer,3\n";

pub(crate) const KUBERNETES: Product = Product {
    name: "Kubernetes",
    program: "kube-apiserver",
    url: |port, folder| {
        format!(
            "k8s://locks?kubeconfig={}/kubeconfig&endpoint=https://127.0.0.1:{port}",
            folder.display()
        )
    },
    recipe,
    topologies: &[Topology::single("kubernetes", &[Trait::Slow])],
};

fn recipe(launchers: &Launchers, kind: Kind, folder: &Path, extra: &[&str]) -> Result<Recipe> {
    let etcd = Node::start(|_| etcd::recipe(launchers, &[])).context("cannot start its etcd")?;
    let port = Port::reserve()?;
    let authority = Authority::new()?;
    let server = authority.issue("server", "IP:127.0.0.1")?;
    let client = authority.issue("locker", "DNS:locker")?;
    for (from, to) in [
        (authority.cert(), "ca.pem"),
        (server.cert, "server.pem"),
        (server.key, "server.key"),
        (client.cert, "locker.pem"),
        (client.key, "locker.key"),
    ] {
        fs::copy(from, folder.join(to))?;
    }
    fs::write(folder.join("users.csv"), USERS)?;
    let kubeconfig = format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: test\n\
         clusters: [{{name: test, cluster: {{server: 'https://127.0.0.1:{}', certificate-authority: ca.pem}}}}]\n\
         contexts: [{{name: test, context: {{cluster: test, user: locker}}}}]\n\
         users: [{{name: locker, user: {{token: locker}}}}]\n",
        port.number()
    );
    fs::write(folder.join("kubeconfig"), kubeconfig)?;
    let flags = "--bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none \
        --tls-cert-file=server.pem --tls-private-key-file=server.key --client-ca-file=ca.pem \
        --token-auth-file=users.csv --authorization-mode=RBAC --service-cluster-ip-range=10.0.0.0/24 \
        --service-account-key-file=server.pem --service-account-signing-key-file=server.key \
        --service-account-issuer=https://127.0.0.1";
    let mut command = launchers.command(kind.program());
    command
        .args(flags.split_whitespace())
        .arg(format!("--secure-port={}", port.number()))
        .arg(format!("--etcd-servers=http://127.0.0.1:{}", etcd.port()))
        .args(extra);
    Ok(Recipe {
        command,
        port,
        other_ports: Vec::new(),
        ready: |port| as_cluster_admin(port, "GET", "/readyz", "").is_ok(),
        extras: Extras {
            fill: Some(fill),
            _companion: Some(Box::new(etcd)),
            ..Extras::default()
        },
    })
}

fn fill(port: u16) -> Result<()> {
    let role = MANUAL
        .split("```yaml\n")
        .nth(1)
        .and_then(|block| block.split("```").next());
    let binding = "{metadata: {name: locker}, subjects: [{kind: User, name: locker}], roleRef: {kind: Role, name: fencelock}}";
    let rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/locks";
    as_cluster_admin(
        port,
        "POST",
        "/api/v1/namespaces",
        "metadata: {name: locks}",
    )?;
    as_cluster_admin(
        port,
        "POST",
        &format!("{rbac}/roles"),
        role.context("the manual has no Role")?,
    )?;
    as_cluster_admin(
        port,
        "POST",
        &format!("{rbac}/rolebindings"),
        &format!("---\n{binding}"),
    )?;
    let leases =
        format!("https://127.0.0.1:{port}/apis/coordination.k8s.io/v1/namespaces/locks/leases");
    crate::waiting::until("the role", || curl(&leases, &["--oauth2-bearer", "locker"])).map(drop)
}

/// Sends a request to the API server at this port, with a body in YAML, and returns the reply's JSON.
///
/// # Errors
/// The server's refusal.
pub fn as_cluster_admin(port: u16, method: &str, path: &str, yaml: &str) -> Result<String> {
    let kind = if method == "PATCH" {
        "application/merge-patch+json"
    } else {
        "application/yaml"
    };
    let kind = format!("Content-Type: {kind}");
    let arguments = [
        "--oauth2-bearer",
        "admin",
        "--request",
        method,
        "--header",
        &kind,
        "--data-raw",
        yaml,
    ];
    curl(&format!("https://127.0.0.1:{port}{path}"), &arguments)
}
