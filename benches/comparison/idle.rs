//! What a setup costs while nothing happens.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::lab::{Host, secs};
use crate::results::Idle;
use crate::setup::Setup;
use crate::testbed::{Api, Testbed};

const WINDOW: Duration = secs(60);

/// All the setups idle side by side, with no client and no observer.
pub fn measure(setups: &[Setup], api: Option<&Api>) -> BTreeMap<Setup, Idle> {
    let testbeds: Vec<_> = setups.iter().map(|&setup| start(setup, api)).collect();
    for testbed in &testbeds {
        testbed.lab.wait_for_holder();
        testbed.lab.observer().pause();
    }
    sleep(secs(3));

    let before: Vec<_> = testbeds.iter().map(Reading::take).collect();
    sleep(WINDOW);
    let costs = testbeds.iter().zip(before).map(|(testbed, before)| {
        let after = Reading::take(testbed);
        let seconds = (after.at - before.at).as_secs_f64();
        let busiest = after.cpu.iter().zip(before.cpu).map(|(after, before)| after.saturating_sub(before)).max();
        let largest = testbed.lab.nodes().iter().map(|node| node.daemon().memory_kib("Pss")).max();
        Idle {
            pss_mib: largest.unwrap() as f64 / 1024.0,
            cpu_percent: 100.0 * busiest.unwrap().as_secs_f64() / seconds,
            requests_a_minute: (after.requests - before.requests) as f64 * 60.0 / seconds,
        }
    });
    setups.iter().copied().zip(costs).collect()
}

/// Each node runs a copy of the binary, since pages that nodes shared would count for only a part in each one's PSS.
fn start(setup: Setup, api: Option<&Api>) -> Testbed<'_> {
    let testbed = Testbed::build(api);
    let deployment = setup.deploy(&testbed);
    for node in testbed.lab.nodes() {
        let binary = setup.binary().unwrap();
        let copy = testbed.lab.path(node.name()).join(binary.file_name().unwrap());
        fs::create_dir(copy.parent().unwrap()).unwrap();
        fs::copy(binary, &copy).unwrap();
        deployment.start_from(&node, &copy);
    }
    testbed
}

struct Reading {
    at: Instant,
    /// Each node's total.
    cpu: Vec<Duration>,
    requests: usize,
}

impl Reading {
    fn take(testbed: &Testbed) -> Self {
        let cpu = testbed.lab.nodes().iter().map(Host::daemon).map(|daemon| daemon.cpu_time()).collect();
        Self { at: Instant::now(), cpu, requests: testbed.api_requests() }
    }
}
