//! A synchronous netlink socket. The kernel carries out a request inside the call that sends it, so a prebuilt
//! [`Batch`] takes effect with one system call, no allocation and no other thread.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rtnetlink::packet_core::{Emitable, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR};
use rtnetlink::packet_core::{NetlinkBuffer, NlasIterator};
use rustix::io::Errno;
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_LEN: usize = 16;
/// The kernel never puts more than this in one part of a dump.
pub const BUFFER_LEN: usize = 32 * 1024;

/// The kernel's answers to this many failed requests fit the socket's buffer.
pub const PER_CALL: usize = 64;

/// Serialised requests, carried out in order.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    bytes: Vec<u8>,
    /// Given to each request that is pushed, and returned with its failure.
    pub label: u32,
}

/// A request that the kernel refused.
#[derive(Clone, Copy)]
pub struct Failure {
    pub kind: u16,
    pub label: u32,
    pub error: Errno,
}

impl Batch {
    pub fn push(&mut self, kind: u16, flags: u16, message: &impl Emitable) {
        message.emit(self.append(kind, flags, message.buffer_len()));
    }

    pub fn push_bytes(&mut self, kind: u16, flags: u16, payload: &[u8]) {
        self.append(kind, flags, payload.len()).copy_from_slice(payload);
    }

    /// The requests, [`PER_CALL`] at a time.
    fn parts(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = Message::all(&self.bytes);
        std::iter::from_fn(move || {
            let start = rest.0;
            rest.nth(PER_CALL - 1);
            Some(&start[..start.len() - rest.0.len()]).filter(|part| !part.is_empty())
        })
    }

    fn append(&mut self, kind: u16, flags: u16, len: usize) -> &mut [u8] {
        let start = self.bytes.len();
        self.bytes.resize(start + HEADER_LEN + len.next_multiple_of(4), 0);
        let mut header = NetlinkBuffer::new(&mut self.bytes[start..]);
        header.set_length((HEADER_LEN + len) as u32);
        header.set_message_type(kind);
        header.set_flags(NLM_F_REQUEST | flags);
        header.set_sequence_number(self.label);
        &mut self.bytes[start + HEADER_LEN..][..len]
    }
}

#[derive(Clone, Copy)]
pub struct Message<'a> {
    pub kind: u16,
    pub flags: u16,
    pub payload: &'a [u8],
}

/// The messages of one packet.
pub struct Messages<'a>(&'a [u8]);

impl<'a> Iterator for Messages<'a> {
    type Item = Message<'a>;

    fn next(&mut self) -> Option<Message<'a>> {
        // The error for an empty packet would allocate.
        self.0.first()?;
        let message = NetlinkBuffer::new_checked(self.0).ok()?;
        self.0 = self.0.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(Message { kind: message.message_type(), flags: message.flags(), payload: message.payload() })
    }
}

impl<'a> Message<'a> {
    pub fn all(bytes: &'a [u8]) -> Messages<'a> {
        Messages(bytes)
    }

    /// The error in an `NLMSG_ERROR` or `NLMSG_DONE`.
    fn error(self) -> Option<Errno> {
        let code = i32::from_ne_bytes(*self.payload.first_chunk()?);
        (-4095..0).contains(&code).then(|| Errno::from_raw_os_error(-code))
    }
}

/// The value of one attribute. Only those that vipd needs are read, so a newer kernel's cannot spoil a message.
pub fn attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|attribute| attribute.kind() == kind)?;
    let len = usize::from(found.length());
    found.into_inner().get(4..len)
}

pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.try_into().ok().map(u32::from_ne_bytes)
}

pub fn ip_address(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

pub struct Netlink(OwnedFd);

impl Netlink {
    pub fn route() -> io::Result<Self> {
        Self::open(None, 0)
    }

    /// Receives the notifications of these `RTMGRP_*` groups.
    pub fn route_events(groups: u32) -> io::Result<Self> {
        Self::open(None, groups)
    }

    pub fn sock_diag() -> io::Result<Self> {
        Self::open(Some(netlink::SOCK_DIAG), 0)
    }

    pub fn generic() -> io::Result<Self> {
        Self::open(Some(netlink::GENERIC), 0)
    }

    pub fn netfilter() -> io::Result<Self> {
        Self::open(Some(netlink::NETFILTER), 0)
    }

    /// The socket's number, which no other of its protocol in this network namespace has.
    pub fn port(&self) -> io::Result<u32> {
        Ok(SocketAddrNetlink::try_from(net::getsockname(&self.0)?)?.pid())
    }

    fn open(protocol: Option<Protocol>, groups: u32) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
        Ok(Self(socket))
    }

    /// Returns once the kernel has carried out every request, with the first error that is not `harmless`.
    pub fn execute(&self, batch: &Batch, harmless: impl Fn(u16, Errno) -> bool) -> io::Result<()> {
        self.execute_part(&batch.bytes, &harmless)
    }

    /// The same for requests that stand alone, of which any number may fail.
    pub fn execute_in_parts(&self, batch: &Batch, harmless: impl Fn(u16, Errno) -> bool) -> io::Result<()> {
        batch.parts().map(|part| self.execute_part(part, &harmless)).reduce(Result::and).unwrap_or(Ok(()))
    }

    fn execute_part(&self, requests: &[u8], harmless: &impl Fn(u16, Errno) -> bool) -> io::Result<()> {
        let mut outcome = Ok(());
        let finished = self.send_requests(requests, |Failure { kind, error, .. }| {
            if !harmless(kind, error) {
                outcome = outcome.and(Err(error));
            }
        });
        outcome.map_err(io::Error::from).and(finished)
    }

    /// Like [`Self::execute`], but tells of every failure. An error means that some may have gone untold.
    pub fn execute_each(&self, batch: &Batch, failed: impl FnMut(Failure)) -> io::Result<()> {
        self.send_requests(&batch.bytes, failed)
    }

    fn send_requests(&self, requests: &[u8], mut failed: impl FnMut(Failure)) -> io::Result<()> {
        if requests.is_empty() {
            return Ok(());
        }
        net::send(&self.0, requests, SendFlags::empty())?;
        // No acknowledgement is asked for, so only failures are answered. Each quotes its request's header.
        let mut outcome = Ok(());
        let mut buffer = [0; 2 * HEADER_LEN + 4];
        loop {
            match net::recv(&self.0, &mut buffer, RecvFlags::empty()) {
                Ok(_) => {
                    let (payload, request) = (&buffer[HEADER_LEN..], NetlinkBuffer::new(&buffer[HEADER_LEN + 4..]));
                    let error = Message { kind: NLMSG_ERROR, flags: 0, payload }.error();
                    if let Some(error) = error {
                        failed(Failure { kind: request.message_type(), label: request.sequence_number(), error });
                    }
                }
                Err(Errno::AGAIN) => return outcome,
                Err(Errno::NOBUFS) => outcome = outcome.and(Err(Errno::NOBUFS.into())),
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Asks for one object, and returns its message.
    pub fn get<'a>(&self, kind: u16, request: &impl Emitable, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        let mut batch = Batch::default();
        batch.push(kind, 0, request);
        self.ask(&batch, buffer)
    }

    pub fn get_bytes<'a>(&self, kind: u16, request: &[u8], buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        let mut batch = Batch::default();
        batch.push_bytes(kind, 0, request);
        self.ask(&batch, buffer)
    }

    fn ask<'a>(&self, batch: &Batch, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        net::send(&self.0, &batch.bytes, SendFlags::empty())?;
        let message = Message::all(self.receive(buffer)?).next().ok_or(Errno::MSGSIZE)?;
        match message.kind {
            NLMSG_ERROR => Err(message.error().unwrap_or(Errno::PROTO)),
            _ => Ok(message.payload),
        }
    }

    /// Lists objects of one kind. Returns false if they changed meanwhile, so that the list may have gaps.
    pub fn dump(&self, kind: u16, request: &[u8], mut each: impl FnMut(Message<'_>)) -> io::Result<bool> {
        self.dump_while(kind, request, |message| {
            each(message);
            true
        })
    }

    /// Like [`Self::dump`], but stops when `each` returns false. The socket is of no further use then.
    pub fn dump_while(&self, kind: u16, request: &[u8], mut each: impl FnMut(Message<'_>) -> bool) -> io::Result<bool> {
        let mut batch = Batch::default();
        batch.push_bytes(kind, NLM_F_DUMP, request);
        net::send(&self.0, &batch.bytes, SendFlags::empty())?;
        let (mut buffer, mut whole) = (vec![0; BUFFER_LEN], true);
        loop {
            // Reading one part makes the kernel queue the next, so there is never a wait.
            for message in Message::all(self.receive(&mut buffer)?) {
                whole &= message.flags & NLM_F_DUMP_INTR == 0;
                match message.kind {
                    NLMSG_DONE | NLMSG_ERROR => return message.error().map_or(Ok(whole), |error| Err(error.into())),
                    _ if each(message) => {}
                    _ => return Ok(false),
                }
            }
        }
    }

    /// Takes one waiting packet of messages. `ENOBUFS` means that some were lost.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Result<&'a [u8], Errno> {
        let (len, _) = net::recv(&self.0, &mut *buffer, RecvFlags::empty())?;
        Ok(&buffer[..len])
    }
}

impl AsFd for Netlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
