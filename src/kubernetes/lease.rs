//! A Lease, read and written as client-go's leader election does. A write keeps the fields that vipd does not know.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use hyper::Method;
use hyper::body::Bytes;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::api::Class;
use super::{Api, ApiError, Object, escape};

/// The annotation which says that a group's holder wrote the spec.
pub const GROUP_MARK: &str = "vipd/mark";
/// The label on a group's Lease, by which the Services of any vipd in the cluster find it.
pub const GROUP_LABEL: &str = "vipd/group";
/// The annotation on that Lease which lists the group's VIPs, with commas.
pub const GROUP_VIPS: &str = "vipd/vips";

pub type Lease = Object<LeaseBody>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct LeaseBody {
    pub spec: Map<String, Value>,
}

/// The path of a namespace's Leases.
pub fn leases_in(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", escape(namespace))
}

impl Lease {
    /// A Lease that does not exist yet. `key` is `NAMESPACE/NAME`.
    pub fn absent(key: &str) -> Self {
        let (mut lease, (namespace, name)) = (Self::default(), key.split_once('/').unwrap_or_default());
        (lease.metadata.namespace, lease.metadata.name) = (namespace.to_owned(), name.to_owned());
        lease
    }

    /// A Lease that is not found is [absent](Self::absent).
    pub async fn read(api: &Api, key: &str) -> Result<Self, ApiError> {
        let absent = Self::absent(key);
        match api.call(Class::Lease, Method::GET, &absent.path(), Bytes::new()).await {
            Err(error) if error.is_not_found() => Ok(absent),
            answer => answer.and_then(Self::checked),
        }
    }

    /// A compare-and-swap on the version that was read, or the Lease's creation if it was absent.
    pub async fn write(&self, api: &Api) -> Result<Self, ApiError> {
        let (metadata, spec) = (&self.metadata, &self.body.spec);
        let object =
            json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec });
        let (method, path) =
            if self.exists() { (Method::PUT, self.path()) } else { (Method::POST, leases_in(&metadata.namespace)) };
        api.call(Class::Lease, method, &path, object.to_string().into()).await.and_then(Self::checked)
    }

    fn checked(self) -> Result<Self, ApiError> {
        if self.exists() { Ok(self) } else { Err(ApiError::Garbled("has no resource version")) }
    }

    fn path(&self) -> String {
        format!("{}/{}", leases_in(&self.metadata.namespace), escape(&self.metadata.name))
    }

    pub fn exists(&self) -> bool {
        self.metadata.version() != 0
    }

    pub fn holder(&self) -> Option<&str> {
        self.body.spec.get("holderIdentity")?.as_str().filter(|holder| !holder.is_empty())
    }

    pub fn transitions(&self) -> Option<u64> {
        self.body.spec.get("leaseTransitions")?.as_u64()
    }

    pub fn renew_time(&self) -> Option<&str> {
        self.body.spec.get("renewTime")?.as_str()
    }

    pub fn duration(&self) -> Duration {
        let seconds = self.body.spec.get("leaseDurationSeconds").and_then(Value::as_u64).unwrap_or(0);
        Duration::from_secs(seconds.min(i32::MAX as u64))
    }

    /// Differs after any change of the spec.
    pub fn renewal(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        json!(self.body.spec).to_string().hash(&mut hasher);
        hasher.finish()
    }

    /// Acquires or renews it.
    pub fn hold(&mut self, holder: &str, seconds: u64, transitions: u64, now: Timestamp) {
        let transitions = transitions.min(i32::MAX as u64);
        let is_renewal = self.holder() == Some(holder) && self.transitions() == Some(transitions);
        let acquired = self.body.spec.remove("acquireTime").filter(|time| is_renewal && time.is_string());
        let now = json!(format!("{now:.6}"));
        let fields = [
            ("holderIdentity", json!(holder)),
            ("leaseDurationSeconds", json!(seconds)),
            ("leaseTransitions", json!(transitions)),
            ("acquireTime", acquired.unwrap_or_else(|| now.clone())),
            ("renewTime", now),
        ];
        self.body.spec.extend(fields.map(|(name, value)| (name.to_owned(), value)));
    }

    /// Names nobody, for one second.
    pub fn release(&mut self, now: Timestamp) {
        self.hold("", 1, self.transitions().unwrap_or(0), now);
    }
}
