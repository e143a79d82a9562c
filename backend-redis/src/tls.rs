//! TLS. The client crate's own rests on rustls's process-wide default provider, and panics in an
//! application that has enabled two.

use std::sync::Arc;
use std::{fmt, io};

use fencelock_core::store::Tls;
use fencelock_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};

/// Verifies every server's certificate and name.
#[derive(Clone)]
pub(crate) struct Connector(TlsConnector);

impl Connector {
    pub(crate) fn new(tls: Tls) -> Result<Self> {
        let installed = CryptoProvider::get_default().cloned();
        let provider = installed.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| invalid("TLS", error))?
            .with_root_certificates(roots(tls.ca.as_deref())?);
        let config = match tls.identity {
            None => builder.with_no_client_auth(),
            Some((chain, key)) => {
                // The parser's own error may quote the key.
                let key = PrivateKeyDer::from_pem_slice(&key)
                    .map_err(|_| invalid("tls_key", "it is no unencrypted private key"))?;
                (builder.with_client_auth_cert(certificates("tls_cert", &chain)?, key))
                    .map_err(|error| invalid("tls_cert and tls_key", error))?
            }
        };
        Ok(Self(Arc::new(config).into()))
    }

    pub(crate) async fn secure(&self, host: &str, tcp: TcpStream) -> Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(|error| invalid(host, error))?;
        let handshake = async {
            let mut stream = self.0.connect(name, tcp).await?;
            // In TLS 1.3 a server refuses the client's certificate only after the handshake. Any
            // reply, even NOAUTH, shows that it did not.
            let sent = stream
                .write_all(b"PING\r\n")
                .await
                .and(stream.flush().await);
            while stream.read_u8().await? != b'\n' {}
            sent.map(|()| stream)
        };
        handshake.await.map_err(|error| sort(host, &error))
    }
}

fn roots(ca: Option<&[u8]>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    match ca {
        Some(pem) => {
            for certificate in certificates("tls_ca", pem)? {
                (roots.add(certificate)).map_err(|error| invalid("tls_ca", error))?;
            }
        }
        None => {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        }
    }
    if roots.is_empty() {
        return Err(invalid("TLS", "no certificate is trusted; give tls_ca"));
    }
    Ok(roots)
}

fn certificates(parameter: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let parsed: Result<_, _> = CertificateDer::pem_slice_iter(pem).collect();
    parsed.map_err(|_| invalid(parameter, "its PEM is damaged"))
}

/// A refusal by either side will not pass, so it is no outage.
fn sort(host: &str, error: &io::Error) -> Error {
    let (kind, hint) = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        None => (ErrorKind::Unavailable, ""),
        Some(rustls::Error::AlertReceived(_)) => {
            (ErrorKind::Denied, "; check tls_cert and tls_key")
        }
        Some(_) => (ErrorKind::InvalidConfig, ""),
    };
    Error::new(kind, format!("TLS with {host} failed: {error}{hint}"))
}

fn invalid(subject: &str, cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("{subject}: {cause}"))
}
