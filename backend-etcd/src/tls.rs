//! Sets up TLS, and finds out whether a failure was a certificate's.

use std::fmt::Display;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Certificate, Identity, TlsOptions};
use fencelock_core::store::Tls;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{self, AlertDescription, ClientConfig, RootCertStore};

use crate::error::{Failure, Reply};

/// A member that takes longer over a handshake has an outage, whatever else it has.
const PROBE_LIMIT: Duration = Duration::from_secs(2);

pub(crate) fn options(tls: Tls) -> TlsOptions {
    let options = match tls.ca {
        Some(ca) => TlsOptions::new().ca_certificate(Certificate::from_pem(ca)),
        None => TlsOptions::new().with_native_roots(),
    };
    match tls.identity {
        Some((cert, key)) => options.identity(Identity::from_pem(cert, key)),
        None => options,
    }
}

/// Makes a handshake of its own, with the same certificates as the client.
///
/// In TLS 1.3 a server refuses a client's certificate after the client has finished its handshake.
/// gRPC is writing by then, and often reports no more than a broken pipe. A probe only reads.
#[derive(Clone)]
pub(crate) struct Probe(TlsConnector);

impl Probe {
    pub(crate) fn new(tls: &Tls) -> Reply<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &tls.ca {
            Some(ca) => certificates(ca, "tls_ca")?,
            None => rustls_native_certs::load_native_certs().certs,
        });
        if roots.is_empty() {
            return Err(unusable("tls_ca")("there is no certificate to trust"));
        }
        // rustls has no default of its own if the application enables a second provider.
        let provider = CryptoProvider::get_default().cloned();
        let provider = provider.unwrap_or_else(|| Arc::new(aws_lc_rs::default_provider()));
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(unusable("the default provider of rustls"))?
            .with_root_certificates(roots);
        let mut config = match &tls.identity {
            Some((cert, key)) => {
                // The parser's own message may quote the key.
                let key = PrivateKeyDer::from_pem_slice(key)
                    .map_err(|_| unusable("tls_key")("it is no unencrypted private key"))?;
                builder
                    .with_client_auth_cert(certificates(cert, "tls_cert")?, key)
                    .map_err(unusable("tls_cert with tls_key"))?
            }
            None => builder.with_no_client_auth(),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self(Arc::new(config).into()))
    }

    /// What is wrong with TLS between us and this member, if anything is seen to be.
    pub(crate) async fn diagnose(&self, name: &str, port: u16) -> Option<Failure> {
        use AlertDescription::*;
        let greeted = timeout(PROBE_LIMIT, self.greeting(name, port)).await;
        let error = greeted.ok()?.err()?;
        match error.get_ref()?.downcast_ref::<rustls::Error>()? {
            rustls::Error::AlertReceived(
                BadCertificate
                | CertificateExpired
                | CertificateRequired
                | CertificateRevoked
                | CertificateUnknown
                | UnknownCA
                | UnsupportedCertificate,
            ) => Some(Failure::CertificateRefused(error.to_string())),
            rustls::Error::InvalidCertificate(_) | rustls::Error::InvalidMessage(_) => {
                Some(Failure::Untrusted(error.to_string()))
            }
            _ => None,
        }
    }

    /// An HTTP/2 server speaks first.
    async fn greeting(&self, name: &str, port: u16) -> io::Result<u8> {
        let server = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let socket = TcpStream::connect((name, port)).await?;
        self.0.connect(server, socket).await?.read_u8().await
    }
}

fn certificates(pem: &[u8], key: &'static str) -> Reply<Vec<CertificateDer<'static>>> {
    let parsed = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>();
    parsed.map_err(unusable(key))
}

fn unusable<E: Display>(what: &'static str) -> impl Fn(E) -> Failure {
    move |cause| Failure::Misconfigured(format!("cannot set up TLS: {what}: {cause}"))
}
