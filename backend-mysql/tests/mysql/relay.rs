//! A proxy that treats a connection's two ends differently, as the suite's cannot.

use anyhow::{Context, Result, ensure};
use fencelock_conformance::skip;
use fencelock_core::store::StoreUrl;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

/// What happens to an open connection.
#[derive(Clone, Copy)]
pub(crate) enum Fault {
    /// The client keeps its socket, which leads to a new session on the server.
    DialAgain,
    /// Nothing passes any more, and neither end is told.
    Silence,
    /// The client's end is closed, and the server is not told.
    CloseClientEnd,
    /// Both ends are closed when the client next sends this text.
    CloseAt(&'static str),
}

/// A fault, and whom to tell once it is in effect.
type Order = (Fault, oneshot::Sender<()>);

pub(crate) struct Relay {
    pub(crate) url: StoreUrl,
    accepted: mpsc::UnboundedReceiver<mpsc::Sender<Order>>,
    _task: JoinSet<()>,
}

impl Relay {
    pub(crate) async fn open(mut url: StoreUrl) -> Result<Self> {
        if url.password.is_some() {
            return Err(skip("only a login without a password can be repeated"));
        }
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let host = url.hosts.first_mut().context("no host")?;
        let server = host.address(3306);
        host.name = "127.0.0.1".to_owned();
        host.port = Some(listener.local_addr()?.port());
        let (report, accepted) = mpsc::unbounded_channel();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                let (control, orders) = mpsc::channel(1);
                let _ = report.send(control);
                connections.spawn(relay(client, server.clone(), orders));
            }
        });
        Ok(Self {
            url,
            accepted,
            _task: task,
        })
    }

    /// Keeps the connections that are open now out of any later fault.
    pub(crate) fn spare_open_connections(&mut self) {
        while self.accepted.try_recv().is_ok() {}
    }

    /// Applies a fault to each open connection that has had none.
    pub(crate) async fn apply(&mut self, fault: Fault) -> Result<()> {
        let mut applied = Vec::new();
        while let Ok(control) = self.accepted.try_recv() {
            let (done, is_done) = oneshot::channel();
            if control.try_send((fault, done)).is_ok() {
                applied.push(is_done);
            }
        }
        ensure!(!applied.is_empty(), "no connection is open");
        futures_util::future::try_join_all(applied).await?;
        Ok(())
    }
}

async fn relay(
    mut client: TcpStream,
    address: String,
    mut orders: mpsc::Receiver<Order>,
) -> Result<()> {
    client.set_nodelay(true)?;
    let mut server = TcpStream::connect(&address).await?;
    client.write_all(&packet(&mut server).await?).await?;
    let login = packet(&mut client).await?;
    server.write_all(&login).await?;
    let (fault, done) = tokio::select! {
        Some(order) = orders.recv() => order,
        _ = copy_bidirectional(&mut client, &mut server) => return Ok(()),
    };
    match fault {
        Fault::DialAgain => {
            server = TcpStream::connect(&address).await?;
            packet(&mut server).await?;
            server.write_all(&login).await?;
            let reply = packet(&mut server).await?;
            ensure!(reply.get(4) == Some(&0), "the login failed: {reply:?}");
            let _ = done.send(());
            copy_bidirectional(&mut client, &mut server).await?;
            return Ok(());
        }
        Fault::CloseAt(text) => {
            let _ = done.send(());
            return relay_until(client, server, text).await;
        }
        Fault::Silence => {}
        Fault::CloseClientEnd => client.shutdown().await?,
    }
    let _ = done.send(());
    std::future::pending().await
}

async fn relay_until(mut client: TcpStream, mut server: TcpStream, text: &str) -> Result<()> {
    let (mut from_client, mut to_client) = client.split();
    let (mut from_server, mut to_server) = server.split();
    let requests = async {
        loop {
            let request = packet(&mut from_client).await?;
            if String::from_utf8_lossy(&request).contains(text) {
                return Ok(());
            }
            to_server.write_all(&request).await?;
        }
    };
    tokio::select! {
        ended = requests => ended,
        _ = copy(&mut from_server, &mut to_client) => Ok(()),
    }
}

/// Reads a packet with its header, which is a length of three bytes and a sequence number.
async fn packet(stream: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let header = stream.read_u32_le().await?;
    let mut payload = vec![0; (header & 0xff_ffff) as usize];
    stream.read_exact(&mut payload).await?;
    Ok([&header.to_le_bytes()[..], &payload].concat())
}
