//! What the checks and the stores share as clients: whom to trust, and plain words for a failed connection.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::path::Path;

use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

pub const USER_AGENT: &str = concat!("vipd/", env!("CARGO_PKG_VERSION"));

/// Each reads as a sentence after the server's name.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("refused the connection")]
    Refused,
    #[error("failed TLS: {0}")]
    Tls(String),
    #[error("cannot be reached: {0}")]
    Other(String),
}

impl DialError {
    /// Finds the cause at the bottom of an HTTP or gRPC client's layers.
    pub fn from_cause(mut error: &(dyn Error + 'static)) -> Self {
        loop {
            let io = error.downcast_ref::<io::Error>();
            if io.is_some_and(|io| io.kind() == ErrorKind::ConnectionRefused) {
                return Self::Refused;
            }
            if let Some(tls) = error.downcast_ref::<rustls::Error>() {
                return Self::Tls(excerpt(&tls.to_string()));
            }
            // `io::Error::source` skips the error that it wraps.
            let wrapped = io.and_then(io::Error::get_ref).map(|inner| inner as &(dyn Error + 'static));
            match wrapped.or_else(|| error.source()) {
                Some(cause) => error = cause,
                None => return Self::Other(excerpt(&error.to_string())),
            }
        }
    }
}

/// The system's certificate authorities, in DER. An image may have none.
pub fn system_roots() -> Vec<Vec<u8>> {
    usable(rustls_native_certs::load_native_certs().certs)
}

/// The certificate authorities in a PEM file, in DER.
pub fn read_roots(path: &Path) -> Result<Vec<Vec<u8>>, String> {
    let roots = usable(CertificateDer::pem_slice_iter(&read_pem(path)?).map_while(Result::ok));
    if roots.is_empty() { Err(format!("{} holds no PEM certificate", path.display())) } else { Ok(roots) }
}

/// The file's bytes, without a byte-order mark.
pub fn read_pem(path: &Path) -> Result<Vec<u8>, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("{} cannot be read ({error})", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn usable(certificates: impl IntoIterator<Item = CertificateDer<'static>>) -> Vec<Vec<u8>> {
    let parses = |certificate: &CertificateDer| RootCertStore::empty().add(certificate.clone()).is_ok();
    certificates.into_iter().filter(parses).map(|certificate| certificate.to_vec()).collect()
}

/// Another program's text, made fit for one line of a log or a terminal.
pub fn excerpt(text: &str) -> String {
    text.trim().chars().take(300).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}
