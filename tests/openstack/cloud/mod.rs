//! One OpenStack cloud for the whole test process, with a [`Project`] for each scenario. Start at [`Project::new`].
//!
//! ```text
//!   a project's servers:   a   c        client      b
//!                          |   |          |         |
//!                       [ hv1: OVS, OVN's databases ]=Geneve=[ hv2: OVS ]
//!
//!   controller: Keystone, Neutron and MariaDB. Each server's second link, `api`, leads to it.
//! ```
//!
//! There is no Nova: an admin binds each port to a hypervisor, as Nova would.

mod debian;
mod judge;
mod ovn;
mod project;
mod rest;
mod security;
mod server;
mod services;

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{OnceLock, RwLock};

pub use judge::Judge;
pub use ovn::Ovn;
pub use project::Project;
pub use rest::Session;
pub use security::Security;
pub use server::Server;
pub use services::{KEYSTONE, NEUTRON, PASSWORD, REGION, Services};

use crate::lab::Lab;

pub struct Cloud {
    pub ovn: Ovn,
    pub services: Services,
    /// Each project holds this, so that one can have the cloud to itself.
    tenancy: RwLock<()>,
    _lab: Lab,
    _cleanup: Child,
}

impl Cloud {
    /// Starts the cloud, or waits for whoever is starting it. It ends with the test process.
    pub fn shared() -> &'static Self {
        static CLOUD: OnceLock<Option<Cloud>> = OnceLock::new();
        let cloud = CLOUD.get_or_init(|| std::panic::catch_unwind(Self::start).ok());
        cloud.as_ref().expect("the cloud did not start. The first test to fail says why.")
    }

    fn start() -> Self {
        let lab = Lab::with_nodes([""; 0]).build();
        lab.observer().pause();
        let ovn = Ovn::start(&lab);
        let services = Services::start(&lab);
        // A static is never dropped, so the directory is removed when this process's end closes the pipe.
        let mut cleanup = Command::new("sh");
        cleanup.args(["-c", r#"cat; sleep 1; rm -rf "$0""#]).arg(lab.path("")).process_group(0);
        let cleanup = cleanup.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { ovn, services, tenancy: RwLock::default(), _lab: lab, _cleanup: cleanup }
    }
}
