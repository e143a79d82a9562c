//! Makes an acquire reach the server after the client has withdrawn it.
//!
//! Two proxies stand in a row. The one next to the server holds the acquire back. The one next to
//! the client then holds back all that follows on that connection, such as a cancellation or a
//! release. So the acquire can be let through alone, with nothing behind it to undo it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fencelock_core::store::{Answer, Request, Settings};
use fencelock_core::{Locks, Store};
use tokio::time::{sleep, timeout};

use super::support::{millis, while_renewing};
use crate::context::TestContext;
use crate::lock_spec::LockSpec;
use crate::proxy::FaultProxy;
use crate::source::skip;
use crate::waiting::{ROUND_TRIP, eventually, promptly, until, within};

/// A connection to the store through both proxies, with no core above it.
struct Route {
    store: Arc<dyn Store>,
    near_client: FaultProxy,
    near_server: FaultProxy,
}

impl Route {
    async fn open(context: &TestContext, settings: Settings, spec: LockSpec<'_>) -> Result<Self> {
        let near_server = context.proxy().await?;
        let near_client = context.proxy_before(&near_server.url()).await?;
        let store = context.store(near_client.url(), settings).await?;
        // After this, taking the name needs no preparation, such as a connection to its shard.
        let claim = spec.claim()?;
        store
            .acquire(&[Request::Queue(claim.clone())])
            .await
            .remove(0)?;
        store.release(&[claim]).await.remove(0)?;
        // An HTTP client pools a connection only just after its reply, and until then dials another.
        sleep(millis(150)).await;
        Ok(Self {
            store,
            near_client,
            near_server,
        })
    }

    /// Polls `acquire` until its request sticks, and then cuts the connection off from the client.
    async fn hold_back(
        &self,
        acquire: impl Future<Output = Vec<fencelock_core::Result<Answer>>>,
    ) -> Result<()> {
        let before = self.near_server.bytes();
        self.near_server.stall_open_connections();
        let sent = async {
            until("the acquire is sent", || self.near_server.bytes() > before).await?;
            // It may take several packets.
            sleep(millis(150)).await;
            self.near_client.stall_open_connections();
            Ok(())
        };
        tokio::select! {
            sent = sent => sent,
            mut answers = acquire => {
                answers.remove(0)?;
                Err(skip("the store's acquire does not use a connection that is open"))
            }
        }
    }
}

pub(super) async fn late_acquire_goes_away(
    context: &TestContext,
    spec: LockSpec<'_>,
) -> Result<()> {
    let observer = context.client().await?;
    let both = async {
        lands_if_not_withdrawn(context, &observer, spec).await?;
        goes_away_if_withdrawn(context, &observer, spec).await
    };
    both.await.with_context(|| format!("{spec:?}"))
}

async fn is_held(observer: &Locks, spec: LockSpec<'_>) -> Result<bool> {
    Ok(observer.status_of(spec.kind(), spec.name).await?.held)
}

/// Shows that on this store an acquire which is held back in this way does make a claim.
async fn lands_if_not_withdrawn(
    context: &TestContext,
    observer: &Locks,
    spec: LockSpec<'_>,
) -> Result<()> {
    let route = Route::open(context, context.settings(), spec).await?;
    let claim = spec.claim()?;
    let requests = [Request::Queue(claim.clone())];
    let mut acquire = route.store.acquire(&requests);
    route.hold_back(&mut acquire).await?;
    ensure!(!is_held(observer, spec).await?, "it was not held back");
    route.near_server.heal();
    eventually("the delayed acquire lands", || is_held(observer, spec)).await?;
    route.near_client.heal();
    acquire.await.remove(0)?;
    route.store.release(&[claim]).await.remove(0)?;
    route.store.close().await;
    Ok(())
}

/// The client gives up on the acquire as core does. It lives on, and with it any lease or session
/// that the late claim belongs to.
async fn goes_away_if_withdrawn(
    context: &TestContext,
    observer: &Locks,
    spec: LockSpec<'_>,
) -> Result<()> {
    let route = Route::open(context, context.short_ttl_settings(), spec).await?;
    let claim = spec.claim()?;
    let requests = [Request::Queue(claim.clone())];
    route.hold_back(route.store.acquire(&requests)).await?;
    route.store.stalled();
    // It may take the stalled connection too, and then arrives last.
    let _ = timeout(ROUND_TRIP, route.store.release(&[claim])).await;
    ensure!(
        !is_held(observer, spec).await?,
        "it landed before its withdrawal"
    );

    let lands_and_goes = async {
        route.near_server.heal();
        let answered = route.near_server.held_requests_answered();
        promptly("the server answers the late acquire", answered).await?;
        // The answer may be a refusal. If it is not, the claim must be there before a rival asks.
        let lands = eventually("the late acquire lands", || is_held(observer, spec));
        timeout(ROUND_TRIP, lands).await.unwrap_or(Ok(()))?;
        route.near_client.heal();
        let next = spec.rival().take(observer);
        let next = within(context.expiry(), "the late claim is gone", next).await??;
        anyhow::Ok(next.unlock().await?)
    };
    while_renewing(&route.store, lands_and_goes).await?;
    route.store.close().await;
    Ok(())
}
