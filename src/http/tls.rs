//! TLS settings: which servers to trust, and which certificate to present.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, ring, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, InconsistentKeys, RootCertStore,
    SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::dial::excerpt;

const SUPPORTED_KEYS: &str = "RSA of 2048 bits or more, P-256, P-384 or Ed25519";

pub type Certificate = CertificateDer<'static>;

#[derive(Clone, Debug)]
pub enum Trust {
    /// No server is verified.
    Anyone,
    /// A server's certificate must be one of these, or be issued by one.
    Roots(Vec<Certificate>),
}

/// Connections that are made with clones of one value resume each other's sessions.
#[derive(Clone)]
pub struct Tls(Arc<ClientConfig>);

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Tls {
    #[expect(deprecated, reason = "ring, the only provider built in, has no post-quantum key exchange")]
    pub fn new(trust: Trust, identity: Option<CertifiedKey>) -> Self {
        let mut anchors = RootCertStore::empty();
        if let Trust::Roots(roots) = &trust {
            anchors.add_parsable_certificates(roots.iter().cloned());
        }
        let algorithms = ring::default_provider().signature_verification_algorithms;
        let verifier = Arc::new(Verifier { trust, anchors, algorithms });
        let builder = ClientConfig::builder().dangerous().with_custom_certificate_verifier(verifier);
        Self(Arc::new(match identity {
            Some(identity) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(identity))),
            None => builder.with_no_client_auth(),
        }))
    }

    /// The same settings, with which each handshake verifies the server's certificate. A resumed session does not.
    pub fn without_resumption(&self) -> Self {
        let mut config = ClientConfig::clone(&self.0);
        config.resumption = Resumption::disabled();
        Self(Arc::new(config))
    }

    pub async fn handshake(&self, name: &str, tcp: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        TlsConnector::from(self.0.clone()).connect(name, tcp).await
    }
}

/// A client certificate and its key, from PEM. The error reads as a sentence after the certificate's name.
pub fn identity(certificate: &[u8], key: &[u8]) -> Result<CertifiedKey, String> {
    let chain = Vec::from_iter(CertificateDer::pem_slice_iter(certificate).map_while(Result::ok));
    if chain.is_empty() {
        return Err("is not a PEM certificate".into());
    }
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "has no key in unencrypted PEM")?;
    let key = ring::sign::any_supported_type(&key)
        .map_err(|_| format!("has a key that vipd cannot use. Issue it again with {SUPPORTED_KEYS}"))?;
    let identity = CertifiedKey::new(chain, key);
    // rustls cannot parse some certificates that servers accept, such as X.509 v1. The server judges those.
    match identity.keys_match() {
        Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => Err("does not match its key".into()),
        _ => Ok(identity),
    }
}

/// The system's certificate authorities. An image may have none.
pub fn system_roots() -> Vec<Certificate> {
    rustls_native_certs::load_native_certs().certs
}

/// The certificate authorities in a PEM file.
pub fn read_roots(path: &Path) -> Result<Vec<Certificate>, String> {
    let mut roots = Vec::from_iter(CertificateDer::pem_slice_iter(&read_pem(path)?).map_while(Result::ok));
    roots.retain(|root| RootCertStore::empty().add(root.clone()).is_ok());
    if roots.is_empty() { Err(format!("{} holds no PEM certificate", path.display())) } else { Ok(roots) }
}

/// The file's bytes, without a byte-order mark.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{} cannot be read ({error})", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// Why a handshake failed, with the fix if other clients would have accepted the server.
pub(super) fn explain(error: &Error) -> String {
    match error {
        Error::InvalidCertificate(why) if has_unsupported_signature(why) => format!(
            "the authority that signed its certificate uses an algorithm that vipd cannot verify, such as P-521, or \
             ECDSA with SHA-512. Issue the certificate from an authority with {SUPPORTED_KEYS}, signing with SHA-256"
        ),
        Error::InvalidCertificate(why) if is_marked_as_authority(why) => {
            "its certificate is marked as an authority. Add that very certificate to the trusted authorities, or issue \
             it again with CA:FALSE"
                .into()
        }
        Error::AlertReceived(AlertDescription::HandshakeFailure) => format!(
            "it refused the handshake. If its certificate has a P-521 key, issue it again with {SUPPORTED_KEYS}"
        ),
        other => excerpt(&other.to_string()),
    }
}

fn has_unsupported_signature(error: &CertificateError) -> bool {
    use CertificateError::{UnsupportedSignatureAlgorithmContext, UnsupportedSignatureAlgorithmForPublicKeyContext};
    matches!(
        error,
        UnsupportedSignatureAlgorithmContext { .. } | UnsupportedSignatureAlgorithmForPublicKeyContext { .. }
    )
}

/// rustls has no variant for this error of its verifier.
fn is_marked_as_authority(error: &CertificateError) -> bool {
    matches!(error, CertificateError::Other(other) if other.to_string() == "CaUsedAsEndEntity")
}

/// rustls's own checks. Like Go, it also accepts a certificate that is itself among the trusted ones.
#[derive(Debug)]
struct Verifier {
    trust: Trust,
    anchors: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Trust::Roots(roots) = &self.trust {
            let (parsed, is_root) =
                (ParsedCertificate::try_from(certificate)?, roots.iter().any(|it| it == certificate));
            let anchors = if is_root { &RootCertStore::empty() } else { &self.anchors };
            match verify_server_cert_signed_by_trust_anchor(&parsed, anchors, intermediates, now, self.algorithms.all) {
                // A root needs no issuer. rustls has checked its dates before it finds either of these faults.
                Err(Error::InvalidCertificate(why))
                    if is_root && (why == CertificateError::UnknownIssuer || is_marked_as_authority(&why)) => {}
                other => other?,
            }
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trust {
            Trust::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Trust::Roots(_) => verify_tls12_signature(message, certificate, signature, &self.algorithms),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        match self.trust {
            Trust::Anyone => Ok(HandshakeSignatureValid::assertion()),
            Trust::Roots(_) => verify_tls13_signature(message, certificate, signature, &self.algorithms),
        }
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        use SignatureScheme::{ECDSA_NISTP521_SHA512, ECDSA_SHA1_Legacy, ED448, RSA_PKCS1_SHA1};
        let mut schemes = self.algorithms.supported_schemes();
        if let Trust::Anyone = self.trust {
            schemes.extend([ECDSA_NISTP521_SHA512, ED448, RSA_PKCS1_SHA1, ECDSA_SHA1_Legacy]);
        }
        schemes
    }
}
