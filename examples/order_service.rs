//! An axum service with a lock for each order.
//!
//! Two copies of the service run, and an impatient customer pays every order on both at once. Each
//! order is charged once, and different orders do not wait for each other.
//!
//! ```sh
//! cargo run --example order_service
//! cargo run --example order_service --features redis -- redis://127.0.0.1
//! ```

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use fencelock::{ErrorKind, Locks};
use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

const ORDERS: u32 = 20;
const DEFAULT_STORE: &str = "memory://orders";

/// Stands for the payment provider, which all copies share.
#[derive(Clone, Default)]
struct Charges(Arc<Mutex<Vec<u32>>>);

impl Charges {
    fn list(&self) -> Vec<u32> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Looks, and a moment later acts. Without a lock, two requests both find the order unpaid.
    async fn charge_unless_paid(&self, order: u32) -> StatusCode {
        if self.list().contains(&order) {
            return StatusCode::OK;
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
        let mut charges = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        charges.push(order);
        StatusCode::CREATED
    }
}

/// If the customer hangs up, axum drops this future, and that gives up the lock or the wait.
async fn pay(
    State((locks, charges)): State<(Locks, Charges)>,
    Path(order): Path<u32>,
) -> StatusCode {
    let paid = async {
        let request = locks.lock(format!("order:{order}"));
        let guard = request.timeout(Duration::from_secs(30)).await?;
        guard.run(charges.charge_unless_paid(order)).await
    };
    paid.await.unwrap_or_else(|error| match error.kind() {
        ErrorKind::Busy => StatusCode::CONFLICT,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    })
}

/// Starts one copy of the service.
async fn serve(locks: &Locks, charges: &Charges) -> Result<SocketAddr> {
    let router = Router::new().route("/orders/{order}/pay", post(pay));
    let router = router.with_state((locks.clone(), charges.clone()));
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, router).into_future());
    Ok(address)
}

/// The customer's side. Returns the status of the reply.
async fn click_pay(copy: SocketAddr, order: u32) -> Result<StatusCode> {
    let mut connection = TcpStream::connect(copy).await?;
    let request = format!("POST /orders/{order}/pay HTTP/1.0\r\n\r\n");
    connection.write_all(request.as_bytes()).await?;
    let mut reply = String::new();
    connection.read_to_string(&mut reply).await?;
    Ok(reply.split(' ').nth(1).context("no reply")?.parse()?)
}

#[tokio::main]
async fn run(store: &str) -> Result<()> {
    let charges = Charges::default();
    let clients = try_join_all([(); 2].map(|()| fencelock::connect(store))).await?;
    let copies = try_join_all(clients.iter().map(|locks| serve(locks, &charges))).await?;

    let clicks = (0..ORDERS).flat_map(|order| copies.iter().map(move |&c| click_pay(c, order)));
    let replies = try_join_all(clicks).await?;
    ensure!(replies.iter().all(StatusCode::is_success), "{replies:?}");

    let mut charged = charges.list();
    let (requests, count) = (replies.len(), charged.len());
    println!("{requests} requests for {ORDERS} orders made {count} charges.");
    charged.sort_unstable();
    ensure!(charged.into_iter().eq(0..ORDERS), "not one for each order");
    for locks in clients {
        locks.close().await;
    }
    Ok(())
}

fn main() -> Result<()> {
    run(std::env::args().nth(1).as_deref().unwrap_or(DEFAULT_STORE))
}

#[test]
fn each_order_is_charged_once() -> Result<()> {
    run(DEFAULT_STORE)
}
