//! The status that `--openstack` adds to a group.

use serde::{Deserialize, Serialize};

use super::{GroupStatus, Problem, seconds};
use crate::openstack::{CheckError, CloudState, Pairing};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OpenStackStatus {
    pub has_credentials: bool,
    /// The last check of the cloud was completed.
    pub answers: bool,
    pub trouble: Option<String>,
    /// This node's allowed address pair, as last seen.
    pub pair: Pair,
    pub checked_seconds_ago: Option<f64>,
    /// The changes that this daemon has made in the cloud.
    pub repairs: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Pair {
    Present,
    Cidr,
    Missing,
    #[default]
    #[serde(other)]
    Unknown,
}

impl GroupStatus {
    pub fn add_openstack(&mut self, known: &CloudState) {
        let trouble = if let Some(CheckError::Failed(why)) = &known.trouble { Some(why.clone()) } else { None };
        let unchecked = trouble.iter().map(|why| format!("the pairs cannot be checked: {why}"));
        self.problems.extend(unchecked.map(|message| Problem::new("openstack_api", message)));
        self.problems.extend(known.wrong.iter().map(|it| Problem::new("openstack_drift", it.in_full())));
        self.openstack = Some(OpenStackStatus {
            has_credentials: known.trouble != Some(CheckError::NoCredentials),
            answers: known.trouble.is_none() && known.checked.is_some(),
            trouble,
            pair: match known.pairing {
                Some(Pairing::Present) => Pair::Present,
                Some(Pairing::Cidr) => Pair::Cidr,
                Some(Pairing::Missing) => Pair::Missing,
                None => Pair::Unknown,
            },
            checked_seconds_ago: known.checked.map(|at| seconds(at.elapsed())),
            repairs: known.repairs,
        });
    }
}
