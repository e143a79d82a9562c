//! Kubeconfigs, credentials, the Role, and URLs.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fencelock_conformance::{TestContext, eventually, skip};
use fencelock_core::ErrorKind::{self, Denied, InvalidConfig};
use fencelock_testbed::{as_cluster_admin, cases, exclude_each_other, refusal};

cases!(
    each_kind_of_kubeconfig_works,
    bad_access_is_refused_with_the_cause,
    each_verb_of_the_role_is_needed
);

/// The folder and the port of the suite's own server.
pub(crate) fn server(context: &TestContext) -> Result<(PathBuf, u16)> {
    let mut url = context.url();
    let parts = url.take("kubeconfig").zip(url.take("endpoint"));
    let found = parts.and_then(|(file, endpoint)| {
        Some((
            PathBuf::from(file).parent()?.to_owned(),
            endpoint.rsplit(':').next()?.parse().ok()?,
        ))
    });
    let is_ours = |(folder, _): &(PathBuf, u16)| folder.join("users.csv").exists();
    found
        .filter(is_ours)
        .ok_or_else(|| skip("the suite did not start this store"))
}

/// The URL for a kubeconfig whose current context is the second of two.
fn with_kubeconfig(context: &TestContext, cluster: &str, user: &str) -> Result<String> {
    let (folder, port) = server(context)?;
    let file = folder.join(fencelock_core::store::ClaimId::random().to_string());
    let text = format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: b\n\
         clusters:\n- name: c\n  cluster: {{server: 'https://127.0.0.1:{port}', {cluster}}}\n\
         contexts:\n- {{name: a, context: {{cluster: c, user: stranger}}}}\n- {{name: b, context: {{cluster: c, user: u}}}}\n\
         users:\n- {{name: stranger, user: {{token: sesame}}}}\n- name: u\n  user: {{{user}}}\n"
    );
    fs::write(&file, text)?;
    Ok(format!("k8s://locks?kubeconfig={}", file.display()))
}

const AUTHORITY: &str = "certificate-authority: ca.pem";

async fn each_kind_of_kubeconfig_works(context: TestContext) -> Result<()> {
    let (folder, port) = server(&context)?;
    let data = |name| anyhow::Ok(BASE64_STANDARD.encode(fs::read(folder.join(name))?));
    fs::write(folder.join("token"), "locker")?;
    let plugin = folder.join("plugin");
    let reply = r#"{"apiVersion":"client.authentication.k8s.io/v1","kind":"ExecCredential","status":{"token":"locker"}}"#;
    fs::write(&plugin, reply)?;
    let exec = format!(
        "exec: {{apiVersion: client.authentication.k8s.io/v1, command: cat, args: ['{}'], interactiveMode: Never}}",
        plugin.display()
    );
    let embedded = format!(
        "client-certificate-data: {}, client-key-data: {}",
        data("locker.pem")?,
        data("locker.key")?
    );
    let usual = context.client().await?;
    for (url, is_warned_of) in [
        (
            with_kubeconfig(
                &context,
                &format!("certificate-authority-data: {}", data("ca.pem")?),
                &embedded,
            )?,
            false,
        ),
        (
            with_kubeconfig(
                &context,
                AUTHORITY,
                "client-certificate: locker.pem, client-key: locker.key",
            )?,
            false,
        ),
        (
            with_kubeconfig(&context, AUTHORITY, "tokenFile: token")?,
            false,
        ),
        (with_kubeconfig(&context, AUTHORITY, &exec)?, false),
        (
            with_kubeconfig(&context, "insecure-skip-tls-verify: true", "token: locker")?,
            true,
        ),
        (
            format!(
                "k8s://:locker@locks?endpoint=https://127.0.0.1:{port}&tls_ca={}/ca.pem",
                folder.display()
            ),
            false,
        ),
    ] {
        let locks = context
            .client_with(url.parse()?, context.settings())
            .await
            .context(url.clone())?;
        ensure!(locks.warnings().await?.is_empty() != is_warned_of, "{url}");
        exclude_each_other(&usual, &locks).await?;
    }
    Ok(())
}

async fn bad_access_is_refused_with_the_cause(context: TestContext) -> Result<()> {
    let good = with_kubeconfig(&context, AUTHORITY, "token: admin")?;
    let bare_token = "exec: {apiVersion: v1, command: echo, args: [sesame]}";
    let failing = "exec: {apiVersion: client.authentication.k8s.io/v1, command: sh, args: [-c, 'echo sesame; exit 3'], interactiveMode: Never}";
    for (url, kind, words) in [
        (format!("{good}&context=a"), Denied, "401"),
        (format!("{good}&context=z"), InvalidConfig, "context"),
        (
            format!("{good}x"),
            InvalidConfig,
            "failed to read kubeconfig",
        ),
        (
            format!("{good}&namespaces=x"),
            InvalidConfig,
            "unknown URL parameter",
        ),
        (
            good.replace("//locks", "//missing"),
            InvalidConfig,
            "\"missing\" not found",
        ),
        (
            good.replace("//locks", "//locks:6443"),
            InvalidConfig,
            "k8s://NAMESPACE",
        ),
        (
            good.replace("//locks", "//"),
            InvalidConfig,
            "k8s://NAMESPACE",
        ),
        (
            with_kubeconfig(&context, AUTHORITY, "token: locker")?.replace("//locks", "//default"),
            Denied,
            "cannot create",
        ),
        (
            with_kubeconfig(
                &context,
                "certificate-authority: locker.pem",
                "token: locker",
            )?,
            InvalidConfig,
            "TLS failed",
        ),
        (
            with_kubeconfig(&context, AUTHORITY, "token: [sesame")?,
            InvalidConfig,
            "not YAML",
        ),
        (
            with_kubeconfig(&context, AUTHORITY, failing)?,
            ErrorKind::Unavailable,
            "credential plugin",
        ),
        (
            with_kubeconfig(&context, AUTHORITY, bare_token)?,
            InvalidConfig,
            "no ExecCredential",
        ),
    ] {
        let cause = refusal(&context, &url, kind, words).await?;
        ensure!(!cause.contains("sesame"), "{cause}");
    }
    Ok(())
}

async fn each_verb_of_the_role_is_needed(context: TestContext) -> Result<()> {
    const VERBS: [&str; 5] = ["get", "create", "update", "list", "watch"];
    let (_, port) = server(&context)?;
    let rbac = "/apis/rbac.authorization.k8s.io/v1/namespaces/locks";
    as_cluster_admin(
        port,
        "POST",
        &format!("{rbac}/roles"),
        "metadata: {name: viewer}",
    )?;
    let binding = "---\n{metadata: {name: viewer}, subjects: [{kind: User, name: viewer}], roleRef: {kind: Role, name: viewer}}";
    as_cluster_admin(port, "POST", &format!("{rbac}/rolebindings"), binding)?;
    let allow = |verbs: &[&str]| {
        let rules = format!(
            r#"{{"rules":[{{"apiGroups":["coordination.k8s.io"],"resources":["leases"],"verbs":{verbs:?}}}]}}"#
        );
        as_cluster_admin(port, "PATCH", &format!("{rbac}/roles/viewer"), &rules)
    };
    let url = with_kubeconfig(&context, AUTHORITY, "token: viewer")?;
    let held = context.client().await?.lock("x").await?;
    let use_all = async || {
        let locks =
            fencelock_core::Locks::new(context.store(url.parse()?, context.settings()).await?);
        locks.list().await?;
        locks
            .lock("x")
            .timeout(std::time::Duration::from_secs(1))
            .await
            .map(drop)
    };
    for missing in VERBS {
        allow(&Vec::from_iter(
            VERBS.into_iter().filter(|verb| *verb != missing),
        ))?;
        let is_denied = |error: fencelock_core::Error| {
            error.kind() == Denied && error.cause().contains(&format!("cannot {missing} "))
        };
        eventually(&format!("{missing} is missed"), async || {
            Ok(use_all().await.is_err_and(is_denied))
        })
        .await?;
    }
    allow(&["get", "list"])?;
    let mut settings = context.settings();
    settings.read_only = true;
    let viewer = context.client_with(url.parse()?, settings).await?;
    ensure!(viewer.list().await?.pop().and_then(|status| status.token) == Some(held.token()));
    Ok(())
}
