//! Creating the tables, finding them, and the privileges for that.

use anyhow::{Context, Result, ensure};
use fencelock_conformance::TestContext;
use fencelock_core::ErrorKind;
use fencelock_postgres::PostgresStore;
use fencelock_testbed::{Server, cases, exclude_each_other, refusal};
use futures_util::future::try_join_all;

use crate::support::{Sql, connect, private_server};

cases!(
    fifty_clients_start_at_once_on_a_stock_server,
    denial_has_sql_that_works,
    printed_privileges_suffice_and_each_is_needed,
    reader_needs_only_select_and_creates_nothing,
    roles_with_different_search_paths_share_the_locks,
    schema_is_named_in_any_spelling_and_stays_text,
    dropped_table_is_made_again,
    database_may_have_any_encoding_and_a_publication,
);

const CREATE_ROLE: &str = "CREATE ROLE \"lock'er\" LOGIN PASSWORD 'sesame'; \
    REVOKE ALL ON SCHEMA public FROM PUBLIC; \
    ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC";

fn url_of_role(server: &Server) -> String {
    server.url().replace("//postgres@", "//lock%27er:sesame@")
}

async fn fifty_clients_start_at_once_on_a_stock_server(context: TestContext) -> Result<()> {
    let (server, _) = private_server(&["max_connections=100"]).await?;
    let mut settings = context.settings();
    // Other cases share the processors.
    settings.request_timeout *= 4;
    let turn = async |_| {
        let locks = context
            .client_with(server.url().parse()?, settings.clone())
            .await?;
        anyhow::Ok(locks.lock("x").await?.unlock().await?)
    };
    try_join_all((0..50).map(turn)).await.map(drop)
}

async fn denial_has_sql_that_works(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&[]).await?;
    admin.run(CREATE_ROLE).await?;
    let url = url_of_role(&server);
    for (expected, undo) in [
        (
            "CREATE TABLE",
            "REVOKE DELETE ON fencelock_marks FROM \"lock'er\"",
        ),
        ("lacks a privilege", ""),
    ] {
        let cause = refusal(&context, &url, ErrorKind::Denied, expected).await?;
        ensure!(!cause.contains('\n') && !cause.contains("sesame"));
        admin
            .run(cause.split_once("which is: ").context("no SQL")?.1)
            .await?;
        exclude_each_other(
            &connect(&context, &url).await?,
            &connect(&context, &server.url()).await?,
        )
        .await?;
        admin.run(undo).await?;
    }
    let wrong = url.replace("sesame", "wrong");
    refusal(
        &context,
        &wrong,
        ErrorKind::Denied,
        "password authentication failed",
    )
    .await
    .map(drop)
}

async fn printed_privileges_suffice_and_each_is_needed(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&[]).await?;
    let url = url_of_role(&server);
    let script = PostgresStore::setup_sql(url.parse()?)?;
    admin
        .run(&format!("{CREATE_ROLE}; {script}; {script}"))
        .await?;

    let store = context.store(url.parse()?, context.settings()).await?;
    ensure!(
        store.replace_switch_record(None, "1 a").await?
            && store
                .replace_switch_record(Some("1 a"), "1 a b c 0")
                .await?
    );
    let (a, b) = (
        connect(&context, &url).await?,
        connect(&context, &url).await?,
    );
    let writer = a.write("x").await?;
    let reader = tokio::spawn(b.read("x"));
    let guard = writer.downgrade().await?;
    let _reader = reader.await??;
    let namespace = context.settings().namespace;
    let fence = format!(
        "SELECT fencelock_fence('{}', 'x', {})",
        namespace.as_str(),
        guard.token()
    );
    Sql::open(&url.parse()?).await?.run(&fence).await?;
    b.resume(&guard.detach(a.ttl()).await?)
        .await?
        .unlock()
        .await?;
    for slot in [1, 2] {
        a.once("job", slot)
            .await?
            .context("it is done")?
            .done()
            .await?;
    }
    let _leader = a.election("e").campaign("me").await?;
    ensure!(
        a.reset_once("job").await? && b.list().await?.len() == 2 && b.warnings().await?.is_empty()
    );

    for grant in script
        .lines()
        .filter_map(|line| line.strip_prefix("GRANT "))
    {
        let (privileges, object) = grant.split_once(" ON ").context("no object")?;
        for privilege in privileges.split(", ") {
            admin
                .run(&format!(
                    "REVOKE {privilege} ON {}",
                    object.replace(" TO ", " FROM ")
                ))
                .await?;
            refusal(&context, &url, ErrorKind::Denied, grant).await?;
            admin.run(&format!("GRANT {grant}")).await?;
        }
    }
    Ok(())
}

async fn reader_needs_only_select_and_creates_nothing(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&[]).await?;
    admin
        .run(&format!(
            "{CREATE_ROLE}; ALTER ROLE \"lock'er\" SET default_transaction_read_only = on"
        ))
        .await?;
    let mut settings = context.settings();
    settings.read_only = true;
    let early = context
        .client_with(server.url().parse()?, settings.clone())
        .await?;
    ensure!(!early.status("x").await?.held && early.list().await?.is_empty());
    ensure!(
        admin
            .run("SELECT relname FROM pg_class WHERE relname LIKE 'fencelock%'")
            .await?
            .is_empty()
    );

    let guard = connect(&context, &server.url()).await?.lock("x").await?;
    admin.run("GRANT USAGE ON SCHEMA public TO \"lock'er\"; GRANT SELECT ON ALL TABLES IN SCHEMA public TO \"lock'er\"").await?;
    let reader = context
        .client_with(url_of_role(&server).parse()?, settings)
        .await?;
    for locks in [early, reader] {
        ensure!(locks.status("x").await?.token == Some(guard.token()));
    }
    refusal(
        &context,
        &url_of_role(&server),
        ErrorKind::InvalidConfig,
        "read-only",
    )
    .await
    .map(drop)
}

async fn roles_with_different_search_paths_share_the_locks(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&[]).await?;
    admin
        .run(&format!(
            "{CREATE_ROLE}; CREATE SCHEMA AUTHORIZATION \"lock'er\""
        ))
        .await?;
    let in_its_own_schema = connect(&context, &url_of_role(&server)).await?;
    exclude_each_other(&in_its_own_schema, &connect(&context, &server.url()).await?).await
}

async fn schema_is_named_in_any_spelling_and_stays_text(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&["standard_conforming_strings=off"]).await?;
    let with = async |query: &str| connect(&context, &format!("{}?{query}", server.url())).await;
    let named = with("schema=app").await?;
    for query in [
        "currentSchema=app",
        "options=-c%20search_path%3Dapp",
        "options=--search_path%3Dnone,app",
    ] {
        exclude_each_other(&named, &with(query).await?).await?;
    }
    let _held = named.lock("x").await?;
    for query in [
        "",
        "schema=App",
        "schema=%22%27%5C%24%24;--%C3%A9%20@schema@"
            .replace('@', "%40")
            .as_str(),
    ] {
        with(query).await?.try_lock("x").await?.unlock().await?;
    }
    let schemas = admin
        .run("SELECT schemaname FROM pg_tables WHERE tablename = 'fencelock_claims' ORDER BY 1")
        .await?;
    ensure!(
        schemas == ["\"'\\$$;--é @schema@", "App", "app", "public"],
        "{schemas:?}"
    );
    Ok(())
}

async fn dropped_table_is_made_again(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&[]).await?;
    let old = connect(&context, &server.url()).await?;
    let guard = old.lock("x").await?;
    let before = guard.token();
    // A release that was still under way could deadlock with the two drops.
    guard.unlock().await?;
    admin
        .run("DROP TABLE fencelock_claims; DROP SEQUENCE fencelock_numbers")
        .await?;
    ensure!(
        old.try_lock("y")
            .await
            .is_err_and(|error| error.kind() == ErrorKind::InvalidConfig)
    );
    let new = connect(&context, &server.url()).await?;
    ensure!(new.lock("x").await?.token() > before);
    Ok(())
}

async fn database_may_have_any_encoding_and_a_publication(context: TestContext) -> Result<()> {
    let (server, mut admin) = private_server(&["wal_level=logical"]).await?;
    admin
        .run("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0")
        .await?;
    let url = format!("postgres://postgres@127.0.0.1:{}/latin", server.port()).parse()?;
    Sql::open(&url)
        .await?
        .run("CREATE PUBLICATION everything FOR ALL TABLES")
        .await?;
    let mut settings = context.settings();
    settings.label = Some("🔒 '\\\0".into());
    let locks = context.client_with(url, settings.clone()).await?;
    let guard = locks.lock("🔒").await?;
    ensure!(locks.status("🔒").await?.holder.and_then(|it| it.label) == settings.label);
    Ok(guard.unlock().await?)
}
