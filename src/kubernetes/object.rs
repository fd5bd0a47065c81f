//! The parts that all Kubernetes objects have in common.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// `NAMESPACE/NAME`. The namespace of a Node is empty.
pub type Key = Arc<str>;

/// It has every field that a client may write, so an update loses none. The server keeps the others by itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub creation_timestamp: Option<String>,
    #[serde(skip_serializing)]
    pub deletion_timestamp: Option<String>,
    pub labels: HashMap<String, String>,
    pub annotations: HashMap<String, String>,
    generate_name: String,
    pub finalizers: Vec<String>,
    owner_references: Vec<Value>,
    /// Only in a list that has more pages.
    #[serde(skip_serializing)]
    pub(super) r#continue: String,
}

impl Metadata {
    /// Kubernetes numbers the versions of one kind of object in the order of its writes. It is 0 if there is none.
    pub fn version(&self) -> u64 {
        self.resource_version.parse().unwrap_or_default()
    }

    pub fn key(&self) -> Key {
        format!("{}/{}", self.namespace, self.name).into()
    }
}

/// As much of an object as its reader needs. `Body` has the fields beside `metadata`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
pub struct Object<Body> {
    #[serde(default)]
    pub metadata: Metadata,
    #[serde(flatten)]
    pub body: Body,
}

/// For an object whose metadata is enough.
#[derive(Deserialize)]
pub struct NoBody {}

#[derive(Deserialize)]
pub struct List<Body> {
    pub metadata: Metadata,
    #[serde(default = "Option::default")]
    pub items: Option<Vec<Object<Body>>>,
}
