//! The results held against vipd's targets, and against its peers.

use clap::ValueEnum;

use crate::results::{ClientResults, Idle, Results, Span, Summary};
use crate::setup::Setup::{self, *};
use crate::testbed::ASK_EVERY;
use crate::trial::Fault::{self, PlannedStop, PowerLoss};

/// The client sends once a millisecond, so it cannot tell outages apart that differ by less.
const RESOLUTION_MS: f64 = 1.0;

/// Each of vipd's settings, and a peer that a user would weigh it against.
const COMPARED: [(Setup, Setup); 6] = [
    (Vipd, Keepalived),
    (Vipd, Keepalived100ms),
    (Vipd10ms, Keepalived10ms),
    (Vipd10ms, KeepalivedTuned),
    (VipdControlPlane, KubeVip),
    (VipdControlPlane, KubeVipTuned),
];

type Wait = fn(&ClientResults, Setup, Fault) -> Option<Summary>;

pub struct Target {
    pub description: String,
    /// What was measured, and whether it meets the target.
    pub outcome: Option<(String, bool)>,
}

pub fn targets(results: &Results) -> Vec<Target> {
    let at_most = |fault: Fault, limit: f64| Target {
        description: format!("{}: worst outage at most {limit} ms", fault.label()),
        outcome: results.outage(Vipd, fault).map(|outage| (outage.worst.to_string(), outage.worst.millis() <= limit)),
    };
    let waits_at_most = |client: &str, fault: Fault, limit: f64, wait: Wait| Target {
        description: format!("{}: {client} waits at most {limit} ms", fault.label()),
        outcome: [Vipd, VipdControlPlane]
            .into_iter()
            .filter_map(|ours| Some(wait(&results.clients, ours, fault)?.worst))
            .max()
            .map(|worst| (worst.to_string(), worst.millis() <= limit)),
    };
    let medians = |fault, ours, peer| Some((results.outage(ours, fault)?.median, results.outage(peer, fault)?.median));
    let faster = |fault: Fault, peer: Setup, factor: f64| Target {
        description: format!("{}: {factor} times faster than {}", fault.label(), peer.label()),
        outcome: medians(fault, Vipd, peer).map(|(ours, theirs)| {
            let ratio = theirs.millis() / ours.millis().max(RESOLUTION_MS);
            let bound = if ours.millis() < RESOLUTION_MS { "over " } else { "" };
            (format!("{bound}{ratio:.1} times"), ratio >= factor)
        }),
    };
    let ahead = |fault: Fault, ours, peer: Setup| Target {
        description: format!("{}: ahead of {}, at the same heartbeat", fault.label(), peer.label()),
        outcome: medians(fault, ours, peer).map(|(ours, theirs)| {
            (format!("{ours} against {theirs}"), theirs.millis() - ours.millis() > RESOLUTION_MS / 2.0)
        }),
    };
    let idle = |ours: Setup, what: &str, unit: &str, limit: f64, cost: fn(&Idle) -> f64| Target {
        description: format!("Idle {what} of {}: at most {limit}{unit}", ours.label()),
        outcome: results.idle.get(&ours).map(cost).map(|cost| (format!("{cost:.2}{unit}"), cost <= limit)),
    };
    vec![
        at_most(PlannedStop, 10.0),
        at_most(PowerLoss, 350.0),
        at_most(Fault::Kill, 1000.0),
        at_most(Fault::Freeze, 1000.0),
        waits_at_most("an idle TCP client", PlannedStop, 100.0, ClientResults::idle),
        waits_at_most("an idle TCP client", PowerLoss, 500.0, ClientResults::idle),
        waits_at_most("a client-go watch", PlannedStop, 1000.0, ClientResults::watch),
        waits_at_most("a client-go watch", PowerLoss, 1000.0, ClientResults::watch),
        faster(PlannedStop, Keepalived, 30.0),
        faster(PowerLoss, Keepalived, 8.0),
        faster(PowerLoss, KubeVip, 40.0),
        ahead(PlannedStop, Vipd, Keepalived100ms),
        ahead(PowerLoss, Vipd, Keepalived100ms),
        ahead(PlannedStop, Vipd10ms, Keepalived10ms),
        ahead(PowerLoss, Vipd10ms, Keepalived10ms),
        idle(Vipd, "memory", " MiB", 12.0, |idle| idle.pss_mib),
        idle(VipdControlPlane, "memory", " MiB", 12.0, |idle| idle.pss_mib),
        idle(Vipd, "CPU", "%", 1.0, |idle| idle.cpu_percent),
        idle(VipdControlPlane, "CPU", "%", 1.0, |idle| idle.cpu_percent),
    ]
}

/// For each compared pair, the measures in which vipd's median is the worse, with both figures.
pub fn losses(results: &Results) -> Vec<(Setup, Setup, Vec<String>)> {
    let losses = COMPARED.map(|(ours, peer)| (ours, peer, losses_against(results, ours, peer)));
    losses.into_iter().filter(|(_, _, measures)| !measures.is_empty()).collect()
}

fn losses_against(results: &Results, ours: Setup, peer: Setup) -> Vec<String> {
    let mut losses = Vec::new();
    let mut compare = |measure: String, resolution: f64, summary: &dyn Fn(Setup) -> Option<Summary>| {
        if let (Some(ours), Some(theirs)) = (summary(ours), summary(peer))
            && theirs.median != Span::Endless
            && ours.median.millis() - theirs.median.millis() > resolution / 2.0
        {
            losses.push(format!("{measure}: {} against {}", ours.median, theirs.median));
        }
    };
    let asked = ASK_EVERY.as_secs_f64() * 1000.0;
    for &fault in Fault::value_variants() {
        compare(format!("{}, outage", fault.label()), RESOLUTION_MS, &|who| results.outage(who, fault));
        compare(format!("{}, two answerers", fault.label()), asked, &|who| results.two_answerers(who, fault));
        compare(format!("{}, idle client", fault.label()), RESOLUTION_MS, &|who| results.clients.idle(who, fault));
        compare(format!("{}, watch", fault.label()), RESOLUTION_MS, &|who| results.clients.watch(who, fault));
    }
    compare("Start to VIP".into(), asked, &|who| results.start_to_vip(who));

    if let (Some(ours), Some(theirs)) = (results.idle.get(&ours), results.idle.get(&peer)) {
        let costs = [
            ("Memory", " MiB", 1, ours.pss_mib, theirs.pss_mib),
            ("Idle CPU", "%", 2, ours.cpu_percent, theirs.cpu_percent),
            ("API requests a minute", "", 0, ours.requests_a_minute, theirs.requests_a_minute),
        ];
        for (measure, unit, places, ours, theirs) in costs.into_iter().filter(|cost| cost.3 > cost.4) {
            losses.push(format!("{measure}: {ours:.places$}{unit} against {theirs:.places$}{unit}"));
        }
    }
    losses
}
