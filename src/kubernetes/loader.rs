//! Finds the credential, and notices when its files change. Having none is a normal state.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hyper::Uri;
use kube::config::{AuthInfo, Kubeconfig, KubeconfigError};

use super::credential::{Cluster, Credential};
use crate::base::{Registry, lock};
use crate::config::KubeAccess;
use crate::http::tls::{self, Trust};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// A kubeconfig for a few hundred clusters is smaller than this.
const MAX_KUBECONFIG_BYTES: u64 = 4 << 20;

/// The places where a credential may appear. All values for the same places return the same [`Credential`].
#[derive(Clone)]
pub struct CredentialLoader(Arc<Mutex<Loaded>>);

#[derive(Clone, PartialEq)]
struct Sources {
    kubeconfigs: Vec<PathBuf>,
    service_account: PathBuf,
    /// Replaces the credential's own server.
    server: Option<Uri>,
}

struct Loaded {
    sources: Sources,
    /// Every file that `current` came from or would have, as it was just before it was read.
    files: Vec<(PathBuf, Option<Stamp>)>,
    current: Option<Result<Arc<Credential>, String>>,
}

impl CredentialLoader {
    pub fn new(access: &KubeAccess) -> Self {
        let KubeAccess { kubeconfigs, server, .. } = access.clone();
        Self::of(Sources { kubeconfigs, service_account: SERVICE_ACCOUNT.into(), server })
    }

    fn of(sources: Sources) -> Self {
        static LOADERS: Registry<Sources, Mutex<Loaded>> = Registry::new();
        let state = || Mutex::new(Loaded { sources: sources.clone(), files: Vec::new(), current: None });
        Self(LOADERS.get_or_create(&sources, state))
    }

    /// The credential, or why there is none. It is the same `Arc` until a file changes.
    pub fn current(&self) -> Result<Arc<Credential>, String> {
        let mut state = lock(&self.0);
        if let Some(current) = &state.current
            && state.files.iter().all(|(path, stamp)| Stamp::of(path) == *stamp)
        {
            return current.clone();
        }
        state.files.clear();
        let loaded = state.load().map(|mut credential| {
            credential.server = state.sources.server.clone().or(credential.server);
            Arc::new(credential)
        });
        state.current.insert(loaded).clone()
    }
}

impl Loaded {
    fn load(&mut self) -> Result<Credential, String> {
        let mut reasons = Vec::new();
        for path in self.sources.kubeconfigs.clone() {
            match self.load_kubeconfig(&path) {
                Ok(credential) => return Ok(credential),
                Err(why) => reasons.push(format!("{} {why}", path.display())),
            }
        }
        self.load_service_account().map_err(|why| {
            reasons.push(why);
            format!("no credential: {}", reasons.join(", and "))
        })
    }

    fn load_kubeconfig(&mut self, path: &Path) -> Result<Credential, String> {
        self.track(path);
        match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err("does not exist".into()),
            Err(error) => return Err(format!("cannot be read ({error})")),
            Ok(file) if file.is_dir() => return Err("is a directory (it was mounted before it existed)".into()),
            Ok(file) if !file.is_file() => return Err("is not a regular file".into()),
            Ok(file) if file.len() == 0 => return Err("is empty".into()),
            Ok(file) if file.len() > MAX_KUBECONFIG_BYTES => return Err("is larger than 4 MiB".into()),
            Ok(_) => {}
        }
        let mut kubeconfig = Kubeconfig::read_from(path).map_err(describe)?;
        for cluster in kubeconfig.clusters.iter_mut().filter_map(|named| named.cluster.as_mut()) {
            // vipd uses no proxy. Naming one keeps kube from parsing HTTPS_PROXY, which may not be a URL.
            cluster.proxy_url = Some("unused".into());
            cluster.certificate_authority_data.take_if(|data| data.is_empty());
            cluster.certificate_authority.iter().for_each(|file| self.track(Path::new(file)));
        }
        for user in kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref()) {
            user.client_certificate.iter().chain(&user.client_key).for_each(|file| self.track(Path::new(file)));
        }
        let mut config = kube::Config::try_from(kubeconfig).map_err(describe)?;
        if let Some(cluster) = config.auth_info.exec.as_mut().and_then(|exec| exec.cluster.as_mut()) {
            cluster.proxy_url = None;
        }
        let named_roots = config.root_cert.map(|roots| Vec::from_iter(roots.into_iter().map(Into::into)));
        let authority = named_roots.iter().flatten().next().cloned();
        let trust = match config.accept_invalid_certs {
            true => Trust::Anyone,
            false => Trust::Roots(named_roots.unwrap_or_else(tls::system_roots)),
        };
        let tls_name = config.tls_server_name.filter(|name| !name.is_empty());
        Ok(Credential::new(Cluster { server: Some(config.cluster_url), authority, trust, tls_name }, &config.auth_info))
    }

    fn load_service_account(&mut self) -> Result<Credential, String> {
        let [token, authority] = ["token", "ca.crt"].map(|name| self.sources.service_account.join(name));
        self.track(&authority);
        if !token.is_file() {
            self.track(&token);
            return Err("no service account is mounted".into());
        }
        let roots = tls::read_roots(&authority)?;
        let (authority, trust) = (roots.first().cloned(), Trust::Roots(roots));
        let user = AuthInfo { token_file: Some(token.to_string_lossy().into_owned()), ..AuthInfo::default() };
        Ok(Credential::new(Cluster { server: cluster_ip(), authority, trust, tls_name: None }, &user))
    }

    /// Makes a change of this file load the credential again.
    fn track(&mut self, path: &Path) {
        self.files.push((path.to_owned(), Stamp::of(path)));
    }
}

fn cluster_ip() -> Option<Uri> {
    let host = std::env::var("KUBERNETES_SERVICE_HOST").ok()?;
    let port = std::env::var("KUBERNETES_SERVICE_PORT").unwrap_or_else(|_| "443".into());
    let host = if host.contains(':') { format!("[{host}]") } else { host };
    format!("https://{host}:{port}").parse().ok()
}

fn describe(error: KubeconfigError) -> String {
    match error {
        KubeconfigError::ReadConfig(error, _) => format!("cannot be read ({error})"),
        // The parser's message quotes the file, which holds a private key.
        KubeconfigError::Parse(_) => "is not a kubeconfig".into(),
        other => format!("is not usable ({other})"),
    }
}

/// Differs after a write, a rename over the file, or a change of its owner or mode.
#[derive(PartialEq, Eq)]
struct Stamp {
    inode: (u64, u64),
    length: u64,
    changed: (i64, i64),
}

impl Stamp {
    fn of(path: &Path) -> Option<Self> {
        let file = fs::metadata(path).ok()?;
        Some(Self { inode: (file.dev(), file.ino()), length: file.len(), changed: (file.ctime(), file.ctime_nsec()) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kubeconfig(server: &str) -> String {
        format!(
            "current-context: c\ncontexts: [{{name: c, context: {{cluster: c, user: u}}}}]\n\
             clusters: [{{name: c, cluster: {{server: '{server}'}}}}]\nusers: [{{name: u, user: {{token: hush}}}}]\n"
        )
    }

    fn looking_in(directory: &Path, names: &[&str]) -> CredentialLoader {
        let kubeconfigs = names.iter().map(|name| directory.join(name)).collect();
        CredentialLoader::of(Sources { kubeconfigs, service_account: directory.join("account"), server: None })
    }

    fn server_of(credentials: &CredentialLoader) -> String {
        credentials.current().unwrap().server.as_ref().unwrap().to_string()
    }

    #[test]
    fn each_unusable_file_is_explained_without_quoting_it() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("directory")).unwrap();
        fs::write(directory.path().join("empty"), "").unwrap();
        fs::write(directory.path().join("broken"), "users: [{token: hush").unwrap();
        let credentials = looking_in(directory.path(), &["missing", "directory", "empty", "broken"]);
        let why = credentials.current().err().unwrap();
        for part in ["missing does not exist", "directory is a directory", "empty is empty", "broken is not a kube"] {
            assert!(why.contains(part), "{why}");
        }
        assert!(!why.contains("hush"), "{why}");
    }

    #[test]
    fn a_file_is_read_again_only_when_it_appears_or_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let file = |name: &str| directory.path().join(name);
        let credentials = looking_in(directory.path(), &["first", "second"]);
        assert!(credentials.current().is_err());

        fs::write(file("second"), format!("\u{feff}{}", kubeconfig("https://a.test").replace('\n', "\r\n"))).unwrap();
        assert_eq!(server_of(&credentials), "https://a.test/");
        let another_user = looking_in(directory.path(), &["first", "second"]);
        assert!(Arc::ptr_eq(&credentials.current().unwrap(), &another_user.current().unwrap()));

        for server in ["https://b.test/", "https://c.test/"] {
            fs::write(file("new"), kubeconfig(server)).unwrap();
            fs::rename(file("new"), file("first")).unwrap();
            assert_eq!(server_of(&credentials), server);
        }
    }
}
