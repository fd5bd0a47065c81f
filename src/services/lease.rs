//! A Lease as client-go's leader election uses it, with a mark that shows which renewals are vipd's.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Duration;

use hyper::Method;
use k8s_openapi::jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::kubernetes::{Api, ApiError, GROUP_VIPS, Object, escape};

/// kube-vip keeps annotations that it does not know, so this repeats the time of the renewal, and is void after the next.
const MARK: &str = "vipd/services";
/// That of a group's store, which has the same property.
const GROUP_MARK: &str = "vipd/mark";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lease {
    pub version: u64,
    /// Differs after any change of the spec.
    pub renewal: u64,
    pub author: Author,
    pub holder: Holder,
    pub duration: Duration,
}

/// Who wrote the spec.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Author {
    /// A vipd that serves these Services.
    Realm,
    /// A vipd that elects a group's holder on it.
    Group,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    Nobody,
    ThisNode,
    AnotherNode,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Body {
    spec: Value,
}

/// This node, as it signs a Lease.
pub struct Signatory<'a> {
    pub node_name: &'a str,
    pub realm: u64,
    pub duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Hold,
    Release,
}

impl Signatory<'_> {
    fn mark(&self, renew_time: &str) -> String {
        format!("{:016x} {renew_time}", self.realm)
    }

    pub fn read(&self, Object { metadata, body: Body { spec } }: &Object<Body>) -> Lease {
        let renew_time = spec["renewTime"].as_str().unwrap_or("never");
        let mut renewal = DefaultHasher::new();
        spec.to_string().hash(&mut renewal);
        let holder = spec["holderIdentity"].as_str().unwrap_or_default();
        Lease {
            version: metadata.version(),
            renewal: renewal.finish(),
            author: match (metadata.annotations.get(MARK), metadata.annotations.get(GROUP_MARK)) {
                (Some(mark), _) if *mark == self.mark(renew_time) => Author::Realm,
                (_, Some(mark)) if mark.contains(renew_time) => Author::Group,
                // A Service may name any Lease as its own, and must not get a group's while that is between holders.
                _ if holder.is_empty() && metadata.annotations.contains_key(GROUP_VIPS) => Author::Group,
                _ => Author::Other,
            },
            holder: match holder {
                "" => Holder::Nobody,
                name if name.eq_ignore_ascii_case(self.node_name) => Holder::ThisNode,
                _ => Holder::AnotherNode,
            },
            duration: Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(0).min(i32::MAX as u64)),
        }
    }

    /// Writes over the version `over`, or creates the Lease. It does nothing if the Lease has changed since.
    pub async fn write(&self, api: &Api, key: &str, over: Option<u64>, step: Step) -> Result<(), ApiError> {
        let mut lease = if over.is_some() { api.get(&path(key)).await? } else { blank(key) };
        if crate::kubernetes::resource_version(&lease).ok() != over {
            return Ok(());
        }
        let now = format!("{:.6}", Timestamp::now());
        let (holder, seconds) = if step == Step::Hold { (self.node_name, self.duration.as_secs()) } else { ("", 1) };
        let old = &lease["spec"];
        let changes_hands = old["holderIdentity"] != holder;
        let term = old["leaseTransitions"].as_u64().map_or(0, |it| it + u64::from(changes_hands && step == Step::Hold));
        lease["spec"] = json!({
            "holderIdentity": holder,
            "leaseDurationSeconds": seconds,
            "acquireTime": old["acquireTime"].as_str().filter(|_| !changes_hands).unwrap_or(&now),
            "renewTime": now,
            "leaseTransitions": term.min(i32::MAX as u64),
        });
        annotate(&mut lease, MARK, self.mark(&now));
        put(api, key, &lease).await.map(drop)
    }
}

pub fn collection(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", escape(namespace))
}

fn parts(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or_default()
}

pub fn path(key: &str) -> String {
    let (namespace, name) = parts(key);
    format!("{}/{}", collection(namespace), escape(name))
}

pub fn blank(key: &str) -> Value {
    let (namespace, name) = parts(key);
    json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": { "namespace": namespace, "name": name } })
}

/// Sets an annotation of any object.
pub fn annotate(object: &mut Value, name: &str, text: String) {
    *field(field(field(object, "metadata"), "annotations"), name) = text.into();
}

/// The field of that name, which is made if need be. Unlike indexing, it cannot panic on what a server sent.
pub fn field<'a>(object: &'a mut Value, name: &str) -> &'a mut Value {
    if !object.is_object() {
        *object = json!({});
    }
    &mut object[name]
}

/// A compare-and-swap on the version that `lease` has, or its creation if it has none.
pub async fn put(api: &Api, key: &str, lease: &Value) -> Result<Value, ApiError> {
    match lease["metadata"]["resourceVersion"].is_string() {
        true => api.write(Method::PUT, &path(key), lease).await,
        false => api.write(Method::POST, &collection(parts(key).0), lease).await,
    }
}
