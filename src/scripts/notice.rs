//! What a hook is told.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::config::HookKind;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    Holder,
    Standby,
    /// The node does not hold the VIP, and its link or a check has failed.
    Fault,
    Stopped,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Holder => "holder",
            Self::Standby => "standby",
            Self::Fault => "fault",
            Self::Stopped => "stopped",
        }
    }

    fn name_in_keepalived(self) -> &'static str {
        match self {
            Self::Holder => "MASTER",
            Self::Standby => "BACKUP",
            Self::Fault => "FAULT",
            Self::Stopped => "STOP",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notice {
    pub hook: HookKind,
    pub state: State,
    pub reason: String,
    pub group: String,
    pub vips: Vec<IpAddr>,
    pub node_name: String,
    pub priority: u8,
}

impl Notice {
    pub(super) fn variables(&self) -> [(&'static str, String); 6] {
        [
            ("VIPD_EVENT", if self.state == State::Holder { "gained" } else { "lost" }.to_owned()),
            ("VIPD_STATE", self.state.name().to_owned()),
            ("VIPD_REASON", self.reason.clone()),
            ("VIPD_GROUP", self.group.clone()),
            ("VIPD_VIP", Vec::from_iter(self.vips.iter().map(ToString::to_string)).join(" ")),
            ("VIPD_NODE_NAME", self.node_name.clone()),
        ]
    }

    /// What follows the command's own arguments.
    pub(super) fn arguments(&self) -> Vec<String> {
        if self.hook != HookKind::Notify {
            return Vec::new();
        }
        vec!["INSTANCE".into(), self.group.clone(), self.state.name_in_keepalived().into(), self.priority.to_string()]
    }
}
