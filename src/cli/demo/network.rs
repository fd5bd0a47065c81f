//! The demo's network: a namespace for each node, joined by a bridge in the demo's own, where the client lives too.

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use anyhow::Result;
use nix::sched::{CloneFlags, setns, unshare};
use rtnetlink::packet_route::link::{InfoData, InfoVeth};
use rtnetlink::{Handle, LinkBridge, LinkUnspec, LinkVeth};
use tokio::runtime::{self, Runtime};

use super::NODES;

const CLIENT: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
/// Without one, the bridge borrows a port's, and the client forgets its neighbours when that port is unplugged.
const CLIENT_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const PREFIX: u8 = 24;
/// The index given to the bridge, and to each node's link.
const LINK: u32 = 100;

pub struct Network {
    runtime: Runtime,
    /// Configures the bridge's namespace.
    switch: Handle,
    home: File,
    nodes: Vec<File>,
}

impl Network {
    /// Moves the calling thread into a new namespace, so that no mistake here can reach the host's.
    pub fn build() -> Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_io().build()?;
        let home = enter_new_namespace()?;
        let switch = connect(&runtime)?;
        runtime.block_on(async {
            switch
                .link()
                .add(LinkBridge::new("br0").address(CLIENT_MAC.into()).index(LINK).up().build())
                .execute()
                .await?;
            switch.address().add(LINK, CLIENT.into(), PREFIX).execute().await
        })?;

        let mut network = Self { runtime, switch, home, nodes: Vec::new() };
        for (number, name) in (11..).zip(NODES) {
            network.add_node(name, Ipv4Addr::new(192, 0, 2, number))?;
        }
        Ok(network)
    }

    fn add_node(&mut self, name: &str, address: Ipv4Addr) -> Result<()> {
        let namespace = enter_new_namespace()?;
        let node = connect(&self.runtime)?;
        setns(&self.home, CloneFlags::CLONE_NEWNET)?;

        let eth0 = LinkUnspec::new_with_name("eth0").index(LINK).setns_by_fd(namespace.as_raw_fd()).build();
        let port = LinkVeth::new(name, "eth0").set_info_data(InfoData::Veth(InfoVeth::Peer(eth0)));
        // The kernel uses the far end's index only if the near end has one too.
        let port = port.index(port_of(self.nodes.len())).controller(LINK).up().build();
        self.runtime.block_on(async {
            self.switch.link().add(port).execute().await?;
            node.link().set(LinkUnspec::new_with_name("lo").up().build()).execute().await?;
            node.link().set(LinkUnspec::new_with_index(LINK).up().build()).execute().await?;
            node.address().add(LINK, address.into(), PREFIX).execute().await
        })?;
        self.nodes.push(namespace);
        Ok(())
    }

    /// Sockets that `work` opens and programs that it starts stay on the node.
    pub fn on_node<T>(&self, node: usize, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setns(&self.nodes[node], CloneFlags::CLONE_NEWNET)?;
        let outcome = work();
        setns(&self.home, CloneFlags::CLONE_NEWNET)?;
        outcome
    }

    /// No frame passes to or from the node any more.
    pub fn unplug(&self, node: usize) -> Result<()> {
        let port = LinkUnspec::new_with_index(port_of(node)).nocontroller().build();
        Ok(self.runtime.block_on(self.switch.link().set(port).execute())?)
    }
}

fn port_of(node: usize) -> u32 {
    LINK + 1 + node as u32
}

fn enter_new_namespace() -> io::Result<File> {
    unshare(CloneFlags::CLONE_NEWNET)?;
    File::open("/proc/thread-self/ns/net")
}

/// The handle configures the namespace that the thread is in now.
fn connect(runtime: &Runtime) -> io::Result<Handle> {
    let _context = runtime.enter();
    let (connection, handle, _) = rtnetlink::new_connection()?;
    runtime.spawn(connection);
    Ok(handle)
}
