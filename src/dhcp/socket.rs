//! A packet socket that a task can wait on.

use std::io;
use std::os::fd::OwnedFd;

use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;

use crate::net::bpf::{Field, Filter};
use crate::net::socket::close_in_background;
use crate::net::sys;

pub struct FrameSocket {
    /// Tokio needs only a descriptor that carries datagrams. It is `None` only while it is dropped.
    socket: Option<UdpSocket>,
    link: u32,
}

impl FrameSocket {
    /// Opens a socket unless `slot` has one for this link. It receives the frames in which each field has its value.
    pub fn keep_open<'a>(
        slot: &'a mut Option<Self>,
        link: u32,
        ether_type: u16,
        fields: &[(Field, u32)],
    ) -> io::Result<&'a Self> {
        let open = slot.take().filter(|socket| socket.link == link);
        Ok(slot.insert(open.map_or_else(|| Self::open(link, ether_type, fields), Ok)?))
    }

    fn open(link: u32, ether_type: u16, fields: &[(Field, u32)]) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        Filter::default().drop_unless(Field::Link, link).accept_if(fields).attach(&socket)?;
        sys::bind_to_link(&socket, link, ether_type)?;
        Ok(Self { socket: Some(UdpSocket::from_std(OwnedFd::from(socket).into())?), link })
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.socket.iter().try_for_each(|socket| sys::send_frames(socket, [(self.link, frame)].into_iter()).map(drop))
    }

    /// Waits for ever if there is no socket.
    pub async fn receive<'a>(this: Option<&Self>, buffer: &'a mut [u8]) -> &'a [u8] {
        let Some(socket) = this.and_then(|this| this.socket.as_ref()) else { return std::future::pending().await };
        // A link that goes down leaves one error on the socket.
        let len = socket.recv(buffer).await.unwrap_or(0);
        &buffer[..len]
    }
}

impl Drop for FrameSocket {
    fn drop(&mut self) {
        close_in_background(self.socket.take().and_then(|socket| socket.into_std().ok()));
    }
}
