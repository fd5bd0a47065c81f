//! What a group adds to a Lease: the mark which shows that vipd wrote it, and the list of its VIPs.

use std::net::IpAddr;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::election::Owner;
use crate::kubernetes::{GROUP_LABEL, GROUP_MARK, GROUP_VIPS, Lease};
use crate::store::backend::{Claim, Entry, unmarked_owner};

const MARK_VERSION: u32 = 1;

/// Says that a vipd wrote this very renewal. kube-vip keeps annotations that it does not know, so the mark repeats
/// the spec, and is void once they differ.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mark {
    version: u32,
    address: IpAddr,
    holder_identity: String,
    lease_transitions: u64,
    renew_time: String,
}

impl Mark {
    /// The mark that fits the spec as it is.
    fn of(lease: &Lease, address: IpAddr) -> Option<Self> {
        Some(Self {
            version: MARK_VERSION,
            address,
            holder_identity: lease.holder()?.to_owned(),
            lease_transitions: lease.transitions().unwrap_or(0),
            renew_time: lease.renew_time()?.to_owned(),
        })
    }
}

pub fn interpret(lease: Lease, node_name: &str) -> Entry<Lease> {
    let mark = lease.metadata.annotations.get(GROUP_MARK).and_then(|text| serde_json::from_str(text).ok());
    let mark = mark.filter(|mark: &Mark| Mark::of(&lease, mark.address).as_ref() == Some(mark));
    let owner = match (lease.holder(), mark) {
        _ if !lease.exists() => return Entry::absent(0),
        (None, _) => Owner::Released,
        (Some(_), Some(mark)) => Owner::Vipd(mark.address),
        (Some(holder), None) => unmarked_owner(holder, node_name),
    };
    Entry {
        as_of: lease.metadata.version(),
        written: lease.metadata.version(),
        renewal: lease.renewal(),
        owner,
        holder: lease.holder().map(str::to_owned),
        term: lease.transitions().unwrap_or(0),
        duration: Some(lease.duration()),
        basis: lease,
    }
}

/// Makes the Lease name this node, or releases it if there is no claim.
pub fn rewrite(lease: &mut Lease, node_name: &str, claim: Option<Claim>, now: Timestamp) {
    match claim {
        Some(claim) => lease.hold(node_name, claim.seconds().unsigned_abs().into(), claim.term, now),
        None => lease.release(now),
    }
    match claim.and_then(|claim| Mark::of(lease, claim.address)) {
        Some(mark) => lease.metadata.annotations.insert(GROUP_MARK.into(), json!(mark).to_string()),
        None => lease.metadata.annotations.remove(GROUP_MARK),
    };
}

/// Tells the Services of every vipd in the cluster to keep off these VIPs. It stays when the Lease is released.
pub fn publish_vips(lease: &mut Lease, vips: &[IpAddr]) {
    let vips = Vec::from_iter(vips.iter().map(IpAddr::to_string)).join(",");
    lease.metadata.labels.insert(GROUP_LABEL.into(), String::new());
    lease.metadata.annotations.insert(GROUP_VIPS.into(), vips);
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::Value;

    use super::*;

    fn claim() -> Claim {
        Claim { address: "192.0.2.11".parse().unwrap(), term: 4, duration: Duration::from_millis(14_200) }
    }

    fn write(old: &Value, claim: Option<Claim>, second: i64) -> Value {
        let mut lease: Lease = serde_json::from_value(old.clone()).unwrap();
        rewrite(&mut lease, "n1", claim, Timestamp::from_second(second).unwrap());
        json!({ "metadata": lease.metadata, "spec": lease.body.spec })
    }

    fn held() -> Value {
        let metadata = json!({ "resourceVersion": "7", "labels": { "team": "a" }, "annotations": { "note": "b" } });
        write(&json!({ "metadata": metadata, "spec": { "strategy": "kept" } }), Some(claim()), 1)
    }

    fn owner(object: Value) -> Owner {
        interpret(serde_json::from_value(object).unwrap(), "N1").owner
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
            held()["metadata"]["annotations"][GROUP_MARK].as_str().unwrap().replace(r#""version":1"#, r#""version":2"#);
        for mark in [&*mark, "", "[]", "{"] {
            let mut object = held();
            object["metadata"]["annotations"][GROUP_MARK] = mark.into();
            assert_eq!(owner(object), Owner::SameName);
        }
    }

    #[test]
    fn only_a_change_of_the_spec_is_a_renewal() {
        let renewal = |object| interpret(serde_json::from_value(object).unwrap(), "n1").renewal;
        let mut annotated = held();
        annotated["metadata"]["annotations"]["note"] = "c".into();
        assert_eq!(renewal(annotated), renewal(held()));
        assert_ne!(renewal(write(&held(), Some(claim()), 2)), renewal(held()));
    }

    #[test]
    fn a_renewal_keeps_what_others_wrote_and_rounds_the_duration_up() {
        let renewed = write(&held(), Some(claim()), 2);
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
