//! Reads and rewrites a Lease object.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::config::LeaseName;
use crate::election::Owner;
use crate::kubernetes::{ApiError, GROUP_LABEL, GROUP_VIPS, resource_version};
use crate::store::backend::{Claim, Entry, unmarked_owner};

const MARK: &str = "vipd/mark";
const MARK_VERSION: u32 = 1;

/// Says that a vipd wrote this very renewal. kube-vip keeps annotations that it does not know, so the mark repeats
/// the spec, and is void once they differ.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mark {
    version: u32,
    address: IpAddr,
    holder_identity: String,
    lease_transitions: u64,
    renew_time: String,
}

pub fn interpret(object: Value, node_name: &str) -> Result<Entry<Value>, ApiError> {
    let written = resource_version(&object)?;
    let spec = &object["spec"];
    let holder = spec["holderIdentity"].as_str().filter(|holder| !holder.is_empty());
    let term = spec["leaseTransitions"].as_u64().unwrap_or(0);
    let mark = object["metadata"]["annotations"][MARK].as_str().and_then(|text| serde_json::from_str(text).ok());
    let mark = mark.filter(|mark: &Mark| {
        mark.version == MARK_VERSION
            && Some(&*mark.holder_identity) == holder
            && mark.lease_transitions == term
            && spec["renewTime"] == *mark.renew_time
    });
    let owner = match (holder, mark) {
        (None, _) => Owner::Released,
        (Some(_), Some(mark)) => Owner::Vipd(mark.address),
        (Some(holder), None) => unmarked_owner(holder, node_name),
    };
    let mut renewal = DefaultHasher::new();
    spec.to_string().hash(&mut renewal);
    Ok(Entry {
        as_of: written,
        written,
        renewal: renewal.finish(),
        owner,
        holder: holder.map(str::to_owned),
        term,
        duration: Some(Duration::from_secs(spec["leaseDurationSeconds"].as_u64().unwrap_or(0))),
        basis: object,
    })
}

/// The Lease that replaces `old`, which is null if there is none. Without a claim it is released as client-go would.
pub fn rewrite(old: &Value, name: &LeaseName, claim: Option<(&str, Claim)>, now: Timestamp) -> Value {
    let now = format!("{now:.6}");
    let mut spec = fields(&old["spec"]);
    let mut annotations = fields(&old["metadata"]["annotations"]);
    let changes = match claim {
        Some((node_name, claim)) => {
            let term = claim.term.min(i32::MAX as u64);
            let mark = Mark {
                version: MARK_VERSION,
                address: claim.address,
                holder_identity: node_name.to_owned(),
                lease_transitions: term,
                renew_time: now.clone(),
            };
            annotations.insert(MARK.into(), json!(mark).to_string().into());
            let renewing = old["spec"]["holderIdentity"] == node_name && old["spec"]["leaseTransitions"] == term;
            json!({
                "holderIdentity": node_name,
                "leaseDurationSeconds": claim.seconds(),
                "acquireTime": old["spec"]["acquireTime"].as_str().filter(|_| renewing).unwrap_or(&now),
                "renewTime": now,
                "leaseTransitions": term,
            })
        }
        None => {
            annotations.remove(MARK);
            json!({ "holderIdentity": "", "leaseDurationSeconds": 1, "acquireTime": now, "renewTime": now })
        }
    };
    spec.extend(fields(&changes));
    let mut metadata = fields(&old["metadata"]);
    // Left out, these are kept by the server.
    metadata.remove("managedFields");
    metadata.extend(fields(&json!({ "name": name.name, "namespace": name.namespace, "annotations": annotations })));
    json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec })
}

/// Tells the Services of every vipd in the cluster to keep off these VIPs. It stays when the Lease is released.
pub fn publish_vips(lease: &mut Value, vips: &[IpAddr]) {
    let vips = Vec::from_iter(vips.iter().map(IpAddr::to_string)).join(",");
    for (section, name, text) in [("labels", GROUP_LABEL, String::new()), ("annotations", GROUP_VIPS, vips)] {
        let mut entries = fields(&lease["metadata"][section]);
        entries.insert(name.into(), text.into());
        lease["metadata"][section] = entries.into();
    }
}

fn fields(object: &Value) -> Map<String, Value> {
    object.as_object().cloned().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claim() -> Claim {
        Claim { address: "192.0.2.11".parse().unwrap(), term: 4, duration: Duration::from_millis(14_200) }
    }

    fn write(old: &Value, holder: Option<&str>, second: i64) -> Value {
        let name = LeaseName { namespace: "kube-system".into(), name: "lock".into() };
        rewrite(old, &name, holder.map(|holder| (holder, claim())), Timestamp::from_second(second).unwrap())
    }

    fn held() -> Value {
        let metadata = json!({ "resourceVersion": "7", "labels": { "team": "a" }, "annotations": { "note": "b" } });
        write(&json!({ "metadata": metadata, "spec": { "strategy": "kept" } }), Some("n1"), 1)
    }

    fn owner(object: Value) -> Owner {
        interpret(object, "N1").unwrap().owner
    }

    #[test]
    fn a_mark_is_void_once_another_program_writes_the_spec() {
        assert_eq!(owner(held()), Owner::Vipd(claim().address));
        for (field, value, expected) in [
            ("renewTime", json!("1970-01-01T00:00:09.000000Z"), Owner::SameName),
            ("leaseTransitions", json!(5), Owner::SameName),
            ("holderIdentity", json!("n2"), Owner::Foreign),
            ("holderIdentity", json!(""), Owner::Released),
        ] {
            let mut object = held();
            object["spec"][field] = value;
            assert_eq!(owner(object), expected, "{field}");
        }
    }

    #[test]
    fn a_mark_of_another_version_or_shape_is_no_mark() {
        let mark =
            held()["metadata"]["annotations"][MARK].as_str().unwrap().replace(r#""version":1"#, r#""version":2"#);
        for mark in [&*mark, "", "[]", "{"] {
            let mut object = held();
            object["metadata"]["annotations"][MARK] = mark.into();
            assert_eq!(owner(object), Owner::SameName);
        }
    }

    #[test]
    fn only_a_change_of_the_spec_is_a_renewal() {
        let renewal = |object| interpret(object, "n1").unwrap().renewal;
        let mut annotated = held();
        annotated["metadata"]["annotations"]["note"] = "c".into();
        assert_eq!(renewal(annotated), renewal(held()));
        assert_ne!(renewal(write(&held(), Some("n1"), 2)), renewal(held()));
    }

    #[test]
    fn a_renewal_keeps_what_others_wrote_and_rounds_the_duration_up() {
        let renewed = write(&held(), Some("n1"), 2);
        assert_eq!(renewed["metadata"]["labels"]["team"], "a");
        assert_eq!(renewed["metadata"]["annotations"]["note"], "b");
        let expected = json!({
            "holderIdentity": "n1", "leaseDurationSeconds": 15, "leaseTransitions": 4, "strategy": "kept",
            "acquireTime": "1970-01-01T00:00:01.000000Z", "renewTime": "1970-01-01T00:00:02.000000Z",
        });
        assert_eq!(renewed["spec"], expected);
    }

    #[test]
    fn a_release_names_nobody_for_one_second_and_keeps_the_term() {
        let released = write(&held(), None, 3);
        let expected = json!({
            "holderIdentity": "", "leaseDurationSeconds": 1, "leaseTransitions": 4, "strategy": "kept",
            "acquireTime": "1970-01-01T00:00:03.000000Z", "renewTime": "1970-01-01T00:00:03.000000Z",
        });
        assert_eq!(released["spec"], expected);
        assert_eq!(released["metadata"]["annotations"], json!({ "note": "b" }));
    }
}
