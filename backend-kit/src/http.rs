//! An HTTP client with this crate's TLS, whose errors are sorted as a store's must be.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use fencelock_core::store::Tls;
use fencelock_core::{Error, Result};
use futures_util::future::BoxFuture;
use http::{HeaderMap, Request, Response, Uri};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{
    Connected, Connection, HttpConnector, capture_connection,
};
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tower_service::Service;

use crate::error::{invalid_config, unavailable};
use crate::mutex::locked;
use crate::tcp;
use crate::tls::{Connector, TlsStream, refusal};

/// How far a server's clock may be past its `Date` header: a second, since that is cut off, and half
/// of one for a header that was cached, or a front end whose clock differs.
pub const DATE_ERROR: Duration = Duration::from_millis(1500);

/// Longer than the default time between renewals, and shorter than S3 keeps an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// Keeps a pool of connections. It follows no redirect, and repeats no request that was sent.
#[derive(Debug)]
pub struct HttpClient {
    dialer: Dialer,
    pool: Mutex<Arc<Pool>>,
}

#[derive(Debug)]
struct Pool {
    client: Client<Dialer, Full<Bytes>>,
    /// Whether the last request that ended had a reply.
    is_connected: AtomicBool,
    /// Held by the one request that opens a connection for all.
    opening: tokio::sync::Mutex<()>,
}

/// Which versions of HTTP a client speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocols {
    /// Each request has a connection to itself, so none can hold up another.
    Http1,
    /// Requests share a connection, if the server agrees to that in the TLS handshake. One that is
    /// given up then costs no new handshake.
    Http2IfOffered,
}

impl HttpClient {
    /// `https` goes through `proxy`, or else through the one in `HTTPS_PROXY`, unless `NO_PROXY` has
    /// the host.
    pub fn new(tls: Tls, proxy: Option<&Uri>, protocols: Protocols) -> Self {
        let excluded = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy"));
        #[allow(
            deprecated,
            reason = "`build_lossy` is the same, and only in newer versions"
        )]
        let proxies = proxy.map_or_else(Matcher::from_env, |proxy| {
            Matcher::builder()
                .https(proxy.to_string())
                .no(excluded.unwrap_or_default())
                .build()
        });
        let dialer = Dialer(Arc::new(Route {
            tls,
            proxies,
            protocols,
            connector: OnceLock::new(),
        }));
        Self {
            pool: Mutex::new(dialer.pool()),
            dialer,
        }
    }

    /// Sends a request, and returns when the headers of its reply have come.
    ///
    /// # Errors
    /// `InvalidConfig` or `Denied` if TLS can never succeed, and otherwise `Unavailable`.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Incoming>> {
        let mut request = request.map(Full::new);
        let connection = capture_connection(&mut request);
        let pool = Arc::clone(&locked(&self.pool));
        // Otherwise each request would begin a handshake of its own. On a busy machine these outlast
        // the requests, which are repeated, so that no connection is ever made.
        let may_share = self.dialer.0.protocols == Protocols::Http2IfOffered;
        let is_first = || may_share && !pool.is_connected.load(Relaxed);
        let _opening = if is_first() {
            Some(pool.opening.lock().await).filter(|_| is_first())
        } else {
            None
        };
        let response = pool.client.request(request).await;
        pool.is_connected.store(response.is_ok(), Relaxed);
        let response = response.map_err(|error| translate(&error))?;
        // After a failed condition MinIO closes the connection, and does not say that it will.
        if response.status() == http::StatusCode::PRECONDITION_FAILED
            && response
                .headers()
                .get(http::header::SERVER)
                .is_some_and(|name| name == "MinIO")
            && let Some(connected) = &*connection.connection_metadata()
        {
            connected.poison();
        }
        Ok(response)
    }

    /// Makes later requests open new connections.
    pub fn reconnect(&self) {
        *locked(&self.pool) = self.dialer.pool();
    }
}

/// The cause of a failed exchange, which the outer layers of its error do not tell.
pub fn translate(error: &(dyn std::error::Error + 'static)) -> Error {
    if let Some(ours) = error.downcast_ref::<Error>() {
        return ours.clone();
    }
    if error.downcast_ref().is_some_and(hyper::Error::is_parse) {
        return invalid_config(format!("the server does not speak HTTP: {error}"));
    }
    let refused = error.downcast_ref().and_then(refusal);
    refused
        .or_else(|| error.source().map(translate))
        .unwrap_or_else(|| unavailable(error))
}

/// The server's clock, to within [`DATE_ERROR`].
///
/// # Errors
/// `InvalidConfig` if the reply has no `Date`.
pub fn date(headers: &HeaderMap) -> Result<SystemTime> {
    let text = headers
        .get(http::header::DATE)
        .and_then(|value| value.to_str().ok());
    text.and_then(|text| httpdate::parse_http_date(text).ok())
        .ok_or_else(|| {
            invalid_config("the server's reply has no Date header, by which leases expire")
        })
}

/// Reads the URL parameter `endpoint`.
///
/// # Errors
/// `InvalidConfig`, which does not repeat the text.
pub fn parse_endpoint(text: &str) -> Result<Uri> {
    let is_valid = |uri: &Uri| {
        let has_port_if_any = uri
            .authority()
            .is_some_and(|it| it.port_u16().is_some() || it.as_str() == it.host());
        matches!(uri.scheme_str(), Some("http" | "https"))
            && has_port_if_any
            && !text.contains(['@', '?', '#'])
    };
    let parsed = text.parse().ok().filter(is_valid);
    parsed.ok_or_else(|| {
        invalid_config("endpoint is http:// or https://, a host, and at most a port and a path")
    })
}

#[derive(Clone, Debug)]
struct Dialer(Arc<Route>);

#[derive(Debug)]
struct Route {
    tls: Tls,
    proxies: Matcher,
    protocols: Protocols,
    /// Made at the first handshake, since it may load the system's authorities.
    connector: OnceLock<Result<Connector>>,
}

impl Dialer {
    fn pool(&self) -> Arc<Pool> {
        Arc::new(Pool {
            client: Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .pool_idle_timeout(IDLE_TIMEOUT)
                .build(self.clone()),
            is_connected: AtomicBool::new(false),
            opening: tokio::sync::Mutex::default(),
        })
    }
}

impl Route {
    async fn dial(&self, uri: Uri) -> Result<Box<dyn Stream>> {
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        if uri.scheme_str() != Some("https") {
            return Ok(Box::new(
                tcp::dial(host, uri.port_u16().unwrap_or(80)).await?,
            ));
        }
        let protocols = match self.protocols {
            Protocols::Http1 => &["http/1.1"][..],
            Protocols::Http2IfOffered => &["h2", "http/1.1"],
        };
        let tls = self
            .connector
            .get_or_init(|| Connector::new(&self.tls, protocols))
            .clone()?;
        let socket = match self.proxies.intercept(&uri) {
            None => tcp::dial(host, uri.port_u16().unwrap_or(443)).await?,
            Some(proxy) => {
                let mut to_proxy = HttpConnector::new();
                to_proxy.set_nodelay(true);
                let mut tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
                if let Some(login) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(login.clone());
                }
                let failed = |error| {
                    unavailable(format!(
                        "the proxy for HTTPS failed: {}",
                        translate(&error).cause()
                    ))
                };
                tunnel.call(uri.clone()).await.map_err(failed)?.into_inner()
            }
        };
        Ok(Box::new(tls.handshake(host, socket).await?))
    }
}

impl Service<Uri> for Dialer {
    type Response = TokioIo<Box<dyn Stream>>;
    type Error = Error;
    type Future = BoxFuture<'static, Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let route = Arc::clone(&self.0);
        Box::pin(async move { route.dial(uri).await.map(TokioIo::new) })
    }
}

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {
    fn is_http2(&self) -> bool {
        false
    }
}

impl Stream for TcpStream {}

impl Stream for TlsStream<TcpStream> {
    fn is_http2(&self) -> bool {
        self.get_ref().1.alpn_protocol() == Some(b"h2")
    }
}

impl Connection for Box<dyn Stream> {
    fn connected(&self) -> Connected {
        if self.is_http2() {
            Connected::new().negotiated_h2()
        } else {
            Connected::new()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn requests_that_may_share_a_connection_open_one_at_a_time() {
        let server = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}/", server.local_addr().unwrap());
        let client = HttpClient::new(Tls::default(), None, Protocols::Http2IfOffered);
        let send = |_| client.send(Request::get(&url).body(Bytes::new()).unwrap());
        let second_connection = async {
            let _first = server.accept().await.unwrap();
            tokio::time::timeout(Duration::from_millis(200), server.accept()).await
        };
        tokio::select! {
            _ = futures_util::future::join_all((0..8).map(send)) => panic!("nothing was answered"),
            second = second_connection => assert!(second.is_err()),
        }
    }

    #[test]
    fn endpoint_has_no_place_for_a_secret() {
        for good in [
            "http://127.0.0.1:9000",
            "https://s3.example/",
            "http://[::1]:1/account",
        ] {
            assert!(parse_endpoint(good).is_ok(), "{good}");
        }
        for bad in [
            "host:9000",
            "ftp://host",
            "http://a:b@host",
            "http://host/?sig=1",
            "http://host:x",
            "http://",
        ] {
            assert!(parse_endpoint(bad).is_err(), "{bad}");
        }
    }
}
