//! Finds the credential, and notices when its files change. Having none is a normal state.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::Uri;
use kube::config::{KubeConfigOptions, Kubeconfig, KubeconfigError};

use crate::config::KubeAccess;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// A kubeconfig for a few hundred clusters is smaller than this.
const MAX_KUBECONFIG_BYTES: u64 = 4 << 20;

/// Who vipd is to the API, and which authority it trusts.
pub struct Credential {
    pub(super) config: kube::Config,
    /// The server that came with the credential. It is often the VIP or the ClusterIP.
    pub server: Option<Uri>,
}

impl Credential {
    /// No identity and no trust. It has no secret to lose, and `/readyz` is public by default.
    pub fn anonymous() -> Self {
        let mut config = unaddressed();
        config.root_cert = Some(Vec::new());
        config.accept_invalid_certs = true;
        Self { config, server: None }
    }

    /// The first certificate authority that it trusts, in DER. It is empty if there is none.
    pub fn authority(&self) -> &[u8] {
        self.config.root_cert.iter().flatten().next().map_or(&[], Vec::as_slice)
    }

    /// Whether an impostor would be found out before it saw the credential.
    pub fn verifies_servers(&self) -> bool {
        !self.config.accept_invalid_certs
    }
}

/// [`Api`](super::Api) fills in the address.
fn unaddressed() -> kube::Config {
    kube::Config::new(Uri::default())
}

/// The places where a credential may appear.
pub struct Credentials {
    access: KubeAccess,
    service_account: PathBuf,
    /// Every file that `current` came from or would have, as it was just before it was read.
    files: Vec<(PathBuf, Option<Stamp>)>,
    current: Option<Result<Arc<Credential>, String>>,
}

impl Credentials {
    pub fn new(access: &KubeAccess) -> Self {
        Self { access: access.clone(), service_account: SERVICE_ACCOUNT.into(), files: Vec::new(), current: None }
    }

    /// The credential, or why there is none. It is the same `Arc` until a file changes.
    pub async fn current(&mut self) -> Result<Arc<Credential>, String> {
        if let Some(current) = &self.current
            && self.files.iter().all(|(path, stamp)| Stamp::of(path) == *stamp)
        {
            return current.clone();
        }
        self.files.clear();
        let loaded = self.load().await.map(|mut credential| {
            credential.server = self.access.server.clone().or(credential.server);
            Arc::new(credential)
        });
        self.current.insert(loaded).clone()
    }

    async fn load(&mut self) -> Result<Credential, String> {
        let mut reasons = Vec::new();
        for path in self.access.kubeconfigs.clone() {
            match self.load_kubeconfig(&path).await {
                Ok(credential) => return Ok(credential),
                Err(why) => reasons.push(format!("{} {why}", path.display())),
            }
        }
        self.load_service_account().map_err(|why| {
            reasons.push(why);
            format!("no credential: {}", reasons.join(", and "))
        })
    }

    async fn load_kubeconfig(&mut self, path: &Path) -> Result<Credential, String> {
        self.follow(path);
        match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Err("does not exist".into()),
            Err(error) => return Err(format!("cannot be read ({error})")),
            Ok(file) if file.is_dir() => return Err("is a directory (it was mounted before it existed)".into()),
            Ok(file) if !file.is_file() => return Err("is not a regular file".into()),
            Ok(file) if file.len() == 0 => return Err("is empty".into()),
            Ok(file) if file.len() > MAX_KUBECONFIG_BYTES => return Err("is larger than 4 MiB".into()),
            Ok(_) => {}
        }
        let kubeconfig = Kubeconfig::read_from(path).map_err(describe)?;
        let clusters = kubeconfig.clusters.iter().filter_map(|named| named.cluster.as_ref());
        let users = kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
        let authorities = clusters.map(|cluster| &cluster.certificate_authority);
        let identities = users.flat_map(|user| [&user.client_certificate, &user.client_key, &user.token_file]);
        for named_file in authorities.chain(identities).flatten() {
            self.follow(Path::new(named_file));
        }
        let options = KubeConfigOptions::default();
        let config = kube::Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(describe)?;
        Ok(Credential { server: Some(config.cluster_url.clone()), config })
    }

    fn load_service_account(&mut self) -> Result<Credential, String> {
        let (token, authority) = (self.service_account.join("token"), self.service_account.join("ca.crt"));
        self.follow(&token);
        self.follow(&authority);
        if !token.is_file() {
            return Err("no service account is mounted".into());
        }
        let mut config = unaddressed();
        config.root_cert = Some(crate::http::dial::read_roots(&authority)?);
        config.auth_info.token_file = Some(token.to_string_lossy().into_owned());
        Ok(Credential { config, server: cluster_ip() })
    }

    fn follow(&mut self, path: &Path) {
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

    fn looking_in(directory: &Path, names: &[&str]) -> Credentials {
        let kubeconfigs = names.iter().map(|name| directory.join(name)).collect();
        let access = KubeAccess { kubeconfigs, server: None, port: 6443, control_plane: true };
        Credentials { service_account: directory.join("account"), ..Credentials::new(&access) }
    }

    async fn server_of(credentials: &mut Credentials) -> String {
        credentials.current().await.unwrap().server.as_ref().unwrap().to_string()
    }

    #[tokio::test]
    async fn each_unusable_file_is_explained_without_quoting_it() {
        let directory = tempfile::tempdir().unwrap();
        fs::create_dir(directory.path().join("directory")).unwrap();
        fs::write(directory.path().join("empty"), "").unwrap();
        fs::write(directory.path().join("broken"), "users: [{token: hush").unwrap();
        let mut credentials = looking_in(directory.path(), &["missing", "directory", "empty", "broken"]);
        let why = credentials.current().await.err().unwrap();
        for part in ["missing does not exist", "directory is a directory", "empty is empty", "broken is not a kube"] {
            assert!(why.contains(part), "{why}");
        }
        assert!(!why.contains("hush"), "{why}");
    }

    #[tokio::test]
    async fn a_file_is_read_again_only_when_it_appears_or_is_replaced() {
        let directory = tempfile::tempdir().unwrap();
        let file = |name: &str| directory.path().join(name);
        let mut credentials = looking_in(directory.path(), &["first", "second"]);
        assert!(credentials.current().await.is_err());

        fs::write(file("second"), format!("\u{feff}{}", kubeconfig("https://a.test").replace('\n', "\r\n"))).unwrap();
        assert_eq!(server_of(&mut credentials).await, "https://a.test/");
        assert!(Arc::ptr_eq(&credentials.current().await.unwrap(), &credentials.current().await.unwrap()));

        for server in ["https://b.test/", "https://c.test/"] {
            fs::write(file("new"), kubeconfig(server)).unwrap();
            fs::rename(file("new"), file("first")).unwrap();
            assert_eq!(server_of(&mut credentials).await, server);
        }
    }
}
