//! The network between an ensemble's peers: a proxy for each port of each ordered pair.
//!
//! A plain TCP proxy will not do. A peer tells its real address when it calls for an election, and
//! would be called back around the proxy.

use std::io;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use super::priority;
use crate::port::Port;
use crate::topology::{Cut, Isolation};

pub(super) struct Network {
    /// For each node, the quorum port and the election port by which it knows each node.
    views: Vec<Vec<[u16; 2]>>,
    isolated: watch::Sender<Option<Isolation>>,
    runtime: Option<Runtime>,
    _ports: Vec<[Port; 2]>,
}

#[derive(Clone)]
struct Route {
    ends: [usize; 2],
    port: u16,
    is_election: bool,
    isolated: watch::Receiver<Option<Isolation>>,
}

impl Network {
    pub(super) fn new(nodes: usize) -> Result<Self> {
        let ports = (0..nodes).map(|_| Ok([Port::reserve()?, Port::reserve()?]));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let real = ports.iter().map(|pair| pair.each_ref().map(Port::number));
        let mut views = vec![real.collect::<Vec<_>>(); nodes];
        let isolated = watch::Sender::new(None);
        let mut proxies = Vec::new();
        for (from, view) in views.iter_mut().enumerate() {
            for (to, pair) in view.iter_mut().enumerate().filter(|(to, _)| *to != from) {
                for (port, is_election) in pair.iter_mut().zip([false, true]) {
                    let route = Route {
                        ends: [from, to],
                        port: *port,
                        is_election,
                        isolated: isolated.subscribe(),
                    };
                    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
                    listener.set_nonblocking(true)?;
                    *port = listener.local_addr()?.port();
                    proxies.push(route.listen(listener));
                }
            }
        }
        let mut builder = Builder::new_multi_thread();
        builder.on_thread_start(priority::raise_for_this_thread);
        let runtime = builder.worker_threads(1).enable_all().build()?;
        for proxy in proxies {
            runtime.spawn(proxy);
        }
        Ok(Self {
            views,
            isolated,
            runtime: Some(runtime),
            _ports: ports,
        })
    }

    /// The lines of a node's `zoo.cfg` that list the ensemble.
    pub(super) fn config(&self, node: usize) -> String {
        let line = |(id, [quorum, election]): (u8, &[u16; 2])| {
            format!("server.{id}=127.0.0.1:{quorum}:{election}\n")
        };
        (1..).zip(&self.views[node]).map(line).collect()
    }

    pub(super) fn cut_off(&self, node: usize, cut: Cut) {
        self.isolated.send_replace(Some(Isolation { node, cut }));
    }

    pub(super) fn heal(&self) {
        self.isolated.send_replace(None);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        // A plain drop would panic in asynchronous code.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Route {
    async fn listen(self, listener: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            tokio::spawn(self.clone().relay(listener.accept().await?.0));
        }
    }

    async fn relay(self, mut caller: TcpStream) -> io::Result<()> {
        let [calling, called] = self.ends;
        self.passable([calling, called]).await;
        let mut callee = self.dial().await?;
        caller.set_nodelay(true)?;
        callee.set_nodelay(true)?;
        if self.is_election {
            // The greeting is a version, the caller's id and its address. The id alone is the
            // older form, after which the callee goes by its own configuration.
            let _version = caller.read_i64().await?;
            let id = caller.read_i64().await?;
            let mut address = vec![0; caller.read_u32().await? as usize];
            caller.read_exact(&mut address).await?;
            callee.write_i64(id).await?;
        }
        let (from_caller, to_caller) = caller.split();
        let (from_callee, to_callee) = callee.split();
        tokio::select! {
            ended = self.pump(from_caller, to_callee, [calling, called]) => ended,
            ended = self.pump(from_callee, to_caller, [called, calling]) => ended,
        }
    }

    /// A follower may call before its new leader listens. It would try again after a refusal, but
    /// not after the proxy has accepted the call.
    async fn dial(&self) -> io::Result<TcpStream> {
        let mut retries = 0..if self.is_election { 0 } else { 40 };
        loop {
            match TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).await {
                Err(_) if retries.next().is_some() => {
                    tokio::time::sleep(Duration::from_millis(50)).await;
                }
                stream => return stream,
            }
        }
    }

    async fn pump(
        &self,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        ends: [usize; 2],
    ) -> io::Result<()> {
        let mut buffer = vec![0; 64 * 1024];
        loop {
            let count = from.read(&mut buffer).await.unwrap_or(0);
            self.passable(ends).await;
            if count == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..count]).await?;
        }
    }

    async fn passable(&self, [sender, receiver]: [usize; 2]) {
        let open =
            |now: &Option<Isolation>| now.is_none_or(|it| it.passes(Some(sender), Some(receiver)));
        let _ = self.isolated.clone().wait_for(open).await;
    }
}
