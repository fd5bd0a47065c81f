//! Every Service annotation in kube-vip's source is honoured, refused or named in the log.

use super::*;

fn read(name: &str, text: &str) -> Service {
    let mut object = json!({ "metadata": { "namespace": "x", "name": "web" }, "spec": { "type": "LoadBalancer" } });
    merge(&mut object, &annotated(&format!("kube-vip.io/{name}"), text));
    if name == "upnp-lease-duration" {
        merge(&mut object, &annotated("kube-vip.io/forwardUPNP", "true"));
    }
    let elections = if name == "forcePerServiceElection" { "annotated" } else { "all" };
    let words = "SERVICES_NEED_ENDPOINTS=true KUBE_VIP_HOST_ANNOTATION=true";
    let settings = settings(&format!("{words} KUBE_VIP_SERVICE_ELECTION={elections}"));
    Service::read(serde_json::from_value(object).unwrap(), &settings).unwrap()
}

/// The annotation and value that turn on the feature which this annotation only adjusts.
fn feature_of(name: &str) -> Option<[&'static str; 2]> {
    match name {
        _ if name.starts_with("egress-") || name.starts_with("active-endpoint") => Some(["egress", "true"]),
        _ => None,
    }
}

#[test]
fn no_annotation_of_kube_vip_is_dropped_in_silence() {
    let names: Value = serde_saphyr::from_str(include_str!("../../../../tests/data/kube-vip-names.yaml")).unwrap();
    for name in names["annotations"].as_array().unwrap().iter().map(|name| name.as_str().unwrap()) {
        // The tests of DHCP show what these do. Answers always come by broadcast.
        if ["hwaddr", "requestedIP", "loadbalancerHostname", "ddns", "dhcp-broadcast"].contains(&name) {
            continue;
        }
        if let Some([feature, text]) = feature_of(name) {
            let service = read(feature, text);
            assert!(service.role == Role::Unsupported || !service.ignored.is_empty(), "{name} needs {feature}");
        } else {
            let text = if name == "loadbalancerIPs" { "192.0.2.2" } else { "true" };
            assert_ne!(read(name, text), read(name, ""), "{name}");
        }
    }
}

#[test]
fn a_service_with_an_ignored_annotation_is_still_served() {
    let service = read("leaseName", "true");
    assert_eq!((service.role, service.spec_problem, service.ignored.len()), (Role::Served, None, 1));
}
