//! Tells the network where the VIPs are.

use std::io;

use socket2::{Domain, Socket, Type};

use super::placement::Placement;
use crate::election::{VipIndex, VipSet};
use crate::net::sys;
use crate::wire::frame::{self, Frame};

/// A way of drawing the VIPs' traffic to this node. Its methods run on the election's thread and must not block.
pub trait Announcer {
    /// The VIPs are on this node. It is called again from time to time, and is on the hot path.
    fn announce(&mut self, vips: VipSet) -> io::Result<()>;

    /// The VIPs are about to leave this node.
    fn withdraw(&mut self) -> io::Result<()>;
}

/// Announces by gratuitous ARP and unsolicited NA, and sends the election's other frames.
pub struct LinkAnnouncer {
    /// It is bound to no protocol, so it receives nothing and can send on any link.
    socket: Socket,
    prebuilt: Vec<(VipIndex, u32, Frame)>,
    pub frames_sent: u64,
}

impl LinkAnnouncer {
    pub fn open() -> io::Result<Self> {
        Ok(Self { socket: Socket::new(Domain::PACKET, Type::RAW, None)?, prebuilt: Vec::new(), frames_sent: 0 })
    }

    pub fn prepare(&mut self, placements: &[Placement]) {
        self.prebuilt.clear();
        for (index, placement) in (0..).map(VipIndex).zip(placements) {
            let (vip, Some(site)) = (placement.vip, &placement.site) else { continue };
            self.prebuilt.extend(frame::announcements(site.mac, vip).map(|frame| (index, site.index, frame)));
        }
    }

    pub fn send(&mut self, link: u32, frame: &Frame) -> io::Result<()> {
        self.frames_sent += sys::send_frames(&self.socket, [(link, &**frame)].into_iter())? as u64;
        Ok(())
    }
}

impl Announcer for LinkAnnouncer {
    fn announce(&mut self, vips: VipSet) -> io::Result<()> {
        let frames = self.prebuilt.iter().filter(|(vip, ..)| vips.contains(*vip));
        self.frames_sent += sys::send_frames(&self.socket, frames.map(|(_, link, frame)| (*link, &**frame)))? as u64;
        Ok(())
    }

    /// Neighbours cannot be told to forget a MAC. The next holder's announcement replaces it.
    fn withdraw(&mut self) -> io::Result<()> {
        Ok(())
    }
}
