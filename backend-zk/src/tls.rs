//! TLS: the client's options, and the reason for a failed handshake, which it does not tell.

use std::fmt::Display;
use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use fencelock_core::store::{Host, StoreUrl, Tls};
use fencelock_core::{Error, ErrorKind, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{self, AlertDescription, ClientConfig, RootCertStore};
use zookeeper_client as zk;

use crate::config::DEFAULT_PORT;

pub(crate) struct Security {
    options: zk::TlsOptions,
    /// The same, for a handshake of our own.
    connector: TlsConnector,
}

impl Security {
    /// Takes the TLS parameters out of `url`. `None` means plain text.
    pub(crate) fn take(url: &mut StoreUrl) -> Result<Option<Self>> {
        let Some(tls) = Tls::take(url, false)? else {
            return Ok(None);
        };
        // The client panics on such a name, and where rustls cannot choose a provider.
        if let Some(host) = (url.hosts.iter()).find(|h| ServerName::try_from(&*h.name).is_err()) {
            return Err(invalid(
                &host.name,
                "this is no name that a certificate can have",
            ));
        }
        // This leaves alone a provider that the application has chosen.
        let _ = aws_lc_rs::default_provider().install_default();
        let provider =
            CryptoProvider::get_default().ok_or_else(|| invalid("tls", "no provider"))?;

        let ca = tls.ca.map_or_else(system_authorities, Ok)?;
        let text = String::from_utf8_lossy;
        let mut options = (zk::TlsOptions::new().with_pem_ca(&text(&ca)))
            .map_err(|error| invalid("tls_ca", error))?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&ca).flatten());
        let builder = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| invalid("tls", error))?
            .with_root_certificates(roots);
        let config = match &tls.identity {
            None => builder.with_no_client_auth(),
            Some((cert, key)) => {
                // A parser's own error may quote the key.
                let unreadable = || invalid("tls_cert or tls_key", "malformed or encrypted PEM");
                options = (options.with_pem_identity(&text(cert), &text(key)))
                    .map_err(|_| unreadable())?;
                let chain = CertificateDer::pem_slice_iter(cert).flatten().collect();
                let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| unreadable())?;
                (builder.with_client_auth_cert(chain, key))
                    .map_err(|error| invalid("tls_cert and tls_key", error))?
            }
        };
        let connector = TlsConnector::from(Arc::new(config));
        Ok(Some(Self { options, connector }))
    }

    pub(crate) fn options(&self) -> zk::TlsOptions {
        self.options.clone()
    }

    /// What is wrong with TLS to this server, if that is why it gave no session.
    pub(crate) async fn diagnose(&self, server: &Host) -> Option<Error> {
        let error = self.greet(server).await.err()?;
        let server = server.address(DEFAULT_PORT);
        Some(match error.get_ref()?.downcast_ref::<rustls::Error>()? {
            error @ rustls::Error::InvalidCertificate(_) => invalid(server, error),
            // A server that shuts down sends these.
            rustls::Error::AlertReceived(
                AlertDescription::UserCanceled | AlertDescription::InternalError,
            ) => return None,
            rustls::Error::AlertReceived(alert) => Error::new(
                ErrorKind::Denied,
                format!(
                    "{server} refused the handshake ({alert:?}); check the client certificate in tls_cert"
                ),
            ),
            error => invalid(format!("TLS with {server}"), error),
        })
    }

    async fn greet(&self, server: &Host) -> io::Result<()> {
        let name = ServerName::try_from(server.name.clone()).map_err(io::Error::other)?;
        let stream = TcpStream::connect(server.address(DEFAULT_PORT)).await?;
        let mut stream = self.connector.connect(name, stream).await?;
        // In TLS 1.3 the verdict on our certificate comes after the handshake. A server that has
        // no objection answers this command, and one that has may have hung up already.
        let _ = stream.write_all(b"srvr").await;
        let _ = stream.flush().await;
        stream.read_u8().await.map(drop)
    }
}

/// In PEM, which is all that the client takes.
fn system_authorities() -> Result<Vec<u8>> {
    let found = rustls_native_certs::load_native_certs().certs;
    if found.is_empty() {
        return Err(invalid(
            "tls",
            "the system trusts no authority; name one in tls_ca",
        ));
    }
    let pem = found.iter().flat_map(|cert| {
        let body = BASE64_STANDARD.encode(cert);
        format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n").into_bytes()
    });
    Ok(pem.collect())
}

fn invalid(subject: impl Display, cause: impl Display) -> Error {
    Error::new(ErrorKind::InvalidConfig, format!("{subject}: {cause}"))
}
