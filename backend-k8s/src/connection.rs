//! Sends requests to the API server, with the credentials that kube provides, and sorts its refusals.

use std::sync::Arc;
use std::time::SystemTime;

use fencelock_core::store::Login;
use fencelock_core::{Error, ErrorKind, Result};
use fencelock_kit::http::{HttpClient, Protocols, date, translate};
use fencelock_kit::{invalid_config, unavailable};
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use kube::client::{AuthError, Body, ConfigExt};
use serde_json::Value;
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::config::Config;

/// Room for a page of the largest Leases.
pub(crate) const MAX_REPLY_LEN: usize = 32 << 20;

pub(crate) struct Connection {
    client: kube::Client,
    /// For requests, and for watches, which may be so many that they would hold up a renewal.
    pools: Arc<[HttpClient; 2]>,
}

pub(crate) struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) body: Value,
    pub(crate) server_time: SystemTime,
}

impl Connection {
    pub(crate) async fn open(config: Config) -> Result<Self> {
        let Config {
            cluster,
            tls,
            login,
            ..
        } = config;
        let proxy = cluster.proxy_url.as_ref();
        let pool = || HttpClient::new(tls.clone(), proxy, Protocols::Http2IfOffered);
        let pools = Arc::new([pool(), pool()]);
        let shared = Arc::clone(&pools);
        let transport =
            service_fn(move |request| transmit(Arc::clone(&shared), login.clone(), request));
        // A credential plugin is a program, which runs now.
        let layers = tokio::task::spawn_blocking(move || {
            Ok((
                cluster.base_uri_layer(),
                cluster.auth_layer()?,
                cluster.extra_headers_layer()?,
            ))
        });
        let (address, credentials, headers) = layers.await.map_err(unavailable)?.map_err(failed)?;
        let service = ServiceBuilder::new()
            .layer(address)
            .option_layer(credentials)
            .layer(headers)
            .service(transport);
        Ok(Self {
            client: kube::Client::new(service, ""),
            pools,
        })
    }

    pub(crate) fn reconnect(&self) {
        self.pools.iter().for_each(HttpClient::reconnect);
    }

    /// A server that has just started refuses everyone, until it has loaded the roles.
    pub(crate) async fn send(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Response<Body>> {
        let once = async |method, path: &str, body: Option<&Value>| {
            let request = Request::builder()
                .method(method)
                .uri(path)
                .header(header::CONTENT_TYPE, "application/json");
            let body = body.map_or(Vec::new(), |body| body.to_string().into_bytes());
            self.client
                .send(request.body(body.into()).map_err(invalid_config)?)
                .await
                .map_err(failed)
        };
        let response = once(method.clone(), path, body).await?;
        if response.status() != StatusCode::FORBIDDEN {
            return Ok(response);
        }
        if once(Method::GET, "/readyz", None).await?.status() != StatusCode::OK {
            return Err(unavailable(
                "the API server refuses the request, and is not ready",
            ));
        }
        once(method, path, body).await
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Answer> {
        Answer::read(self.send(method, path, body).await?).await
    }
}

async fn transmit(
    pools: Arc<[HttpClient; 2]>,
    login: Login,
    request: Request<Body>,
) -> Result<
    Response<
        impl http_body_util::BodyExt<Data = tokio_util::bytes::Bytes, Error: Into<BoxError>>
        + Send
        + 'static,
    >,
    BoxError,
> {
    let (mut parts, body) = request.into_parts();
    parts
        .headers
        .insert(header::USER_AGENT, HeaderValue::from_static("fencelock"));
    if let Some(token) = login.credentials().await?.password {
        let value = HeaderValue::try_from(format!("Bearer {}", token.expose()));
        let mut value = value
            .map_err(|_| invalid_config("the token has a character that HTTP does not allow"))?;
        value.set_sensitive(true);
        parts.headers.insert(header::AUTHORIZATION, value);
    }
    let is_watch = parts
        .uri
        .query()
        .is_some_and(|query| query.starts_with("watch="));
    let request = Request::from_parts(parts, body.collect_bytes().await?);
    Ok(pools[usize::from(is_watch)].send(request).await?)
}

fn failed(error: kube::Error) -> Error {
    match error {
        // The texts of these two have the plugin's output.
        kube::Error::Auth(AuthError::AuthExecRun { out, .. }) => unavailable(format!(
            "the kubeconfig's credential plugin ended with {}",
            out.status
        )),
        kube::Error::Auth(AuthError::AuthExecParse(_)) => {
            invalid_config("the kubeconfig's credential plugin printed no ExecCredential")
        }
        kube::Error::Auth(error) => invalid_config(format!("cannot get credentials: {error}")),
        error => translate(&error),
    }
}

impl Answer {
    pub(crate) async fn read(response: Response<Body>) -> Result<Self> {
        let (parts, body) = response.into_parts();
        let bytes = Limited::new(body, MAX_REPLY_LEN)
            .collect()
            .await
            .map_err(|error| translate(&*error))?;
        let body = serde_json::from_slice(&bytes.to_bytes()).unwrap_or(Value::Null);
        let mut answer = Self {
            status: parts.status,
            body,
            server_time: SystemTime::UNIX_EPOCH,
        };
        if answer.body.is_null() || answer.status.is_server_error() {
            return Err(answer.refusal());
        }
        answer.server_time = date(&parts.headers)?;
        Ok(answer)
    }

    /// The error, for a status that the caller has no use for.
    pub(crate) fn refusal(&self) -> Error {
        let kind = match self.status.as_u16() {
            401 | 403 => ErrorKind::Denied,
            413 => ErrorKind::LimitExceeded,
            408 | 409 | 410 | 429 | 500.. => ErrorKind::Unavailable,
            _ => ErrorKind::InvalidConfig,
        };
        let message = self.body["message"]
            .as_str()
            .unwrap_or("the reply is not that of a Kubernetes API server");
        Error::new(kind, format!("{message} (HTTP {})", self.status.as_u16()))
    }
}
