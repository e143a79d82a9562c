//! Proxies between the members of a cluster, which can cut one off from the others.

use std::io;
use std::net::Ipv4Addr;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::topology::{Cut, Isolation};

/// From the first bytes of a connection, the port of the proxy before the member that sent them.
type SenderPort = fn(&[u8]) -> Option<u16>;

/// One proxy before each member's port for its peers. Dropping it ends them.
///
/// A member has one address for all its peers, so a proxy tells them apart by what they send.
pub(crate) struct PeerNetwork {
    ports: Arc<[u16]>,
    isolated: watch::Sender<Option<Isolation>>,
}

impl PeerNetwork {
    pub(crate) fn open(peer_ports: &[u16], sender_port: SenderPort) -> Result<Self> {
        let mut listeners = Vec::new();
        let mut ports = Vec::new();
        for _ in peer_ports {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            ports.push(listener.local_addr()?.port());
            listeners.push(listener);
        }
        let ports = Arc::<[_]>::from(ports);
        let (isolated, mut news) = watch::channel(None);
        // A runtime of their own, because the cluster outlives those of the tests that share it.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()?;
        for (member, (listener, &port)) in listeners.into_iter().zip(peer_ports).enumerate() {
            let proxy = Proxy {
                member,
                port,
                ports: Arc::clone(&ports),
                sender_port,
                isolated: news.clone(),
            };
            runtime.spawn(proxy.listen(listener));
        }
        std::thread::spawn(move || {
            runtime.block_on(async { while news.changed().await.is_ok() {} });
        });
        Ok(Self { ports, isolated })
    }

    /// The port for each member to advertise.
    pub(crate) fn ports(&self) -> &[u16] {
        &self.ports
    }

    /// Holds back traffic between this member and the others, and lets the rest through.
    pub(crate) fn cut_off(&self, node: usize, cut: Cut) {
        self.isolated.send_replace(Some(Isolation { node, cut }));
    }

    pub(crate) fn heal(&self) {
        self.isolated.send_replace(None);
    }

    pub(crate) fn isolated(&self) -> Option<usize> {
        self.isolated.borrow().map(|isolation| isolation.node)
    }
}

#[derive(Clone)]
struct Proxy {
    member: usize,
    port: u16,
    ports: Arc<[u16]>,
    sender_port: SenderPort,
    isolated: watch::Receiver<Option<Isolation>>,
}

impl Proxy {
    async fn listen(self, listener: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let (caller, _) = listener.accept().await?;
            tokio::spawn(self.clone().relay(caller));
        }
    }

    async fn relay(self, mut caller: TcpStream) -> io::Result<()> {
        let mut callee = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await?;
        caller.set_nodelay(true)?;
        callee.set_nodelay(true)?;
        let calling_member = OnceLock::new();
        let outward = |bytes: &[u8]| {
            if calling_member.get().is_none()
                && let Some(port) = (self.sender_port)(bytes)
                && let Some(member) = self.ports.iter().position(|&known| known == port)
            {
                calling_member.get_or_init(|| member);
            }
            (calling_member.get().copied(), Some(self.member))
        };
        let back = |_: &[u8]| (Some(self.member), calling_member.get().copied());
        let (from_caller, to_caller) = caller.split();
        let (from_callee, to_callee) = callee.split();
        tokio::select! {
            ended = self.pump(from_caller, to_callee, outward) => ended,
            ended = self.pump(from_callee, to_caller, back) => ended,
        }
    }

    /// `ends` tells from which member some bytes are, and to which, as far as that is known.
    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        ends: impl Fn(&[u8]) -> (Option<usize>, Option<usize>),
    ) -> io::Result<()> {
        let mut isolated = self.isolated.clone();
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let count = from.read(&mut buffer).await?;
            let bytes = &buffer[..count];
            let (sender, receiver) = ends(bytes);
            let passes = |now: &Option<Isolation>| now.is_none_or(|it| it.passes(sender, receiver));
            if isolated.wait_for(passes).await.is_err() || count == 0 {
                return Ok(());
            }
            to.write_all(bytes).await?;
        }
    }
}
