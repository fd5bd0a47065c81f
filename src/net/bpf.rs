//! Socket filters, which keep packets of no interest from ever waking the daemon.

use std::io;
use std::os::fd::AsFd;

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_LDX, BPF_MISC, BPF_RET, BPF_W, BPF_X,
};
use socket2::{SockFilter, SockRef};

/// Copies the accumulator to the index register.
const BPF_TAX: u32 = 0;

/// Something in a packet, by its offset, or something that the kernel knows about it.
#[derive(Clone, Copy)]
pub enum Field {
    Byte(u32),
    Half(u32),
    Word(u32),
    /// Only for [`Filter::drop_unless_any_bit`], in a packet that begins with an IPv4 header of any length.
    ByteAfterIpv4Header(u32),
    /// One of the `PACKET_*` values.
    PacketType,
    Link,
}

/// Rules that are tried in order. A packet that is too short for a field under test is dropped.
#[derive(Default)]
pub struct Filter(Vec<SockFilter>);

impl Filter {
    /// Accepts a packet if each field has its value.
    pub fn accept_if(&mut self, tests: &[(Field, u32)]) -> &mut Self {
        self.rule(tests, u32::MAX)
    }

    pub fn accept_unless(&mut self, field: Field, value: u32) -> &mut Self {
        self.0.extend([load(field), compare(value, 1, 0), keep(u32::MAX)]);
        self
    }

    pub fn drop_if(&mut self, field: Field, value: u32) -> &mut Self {
        self.rule(&[(field, value)], 0)
    }

    pub fn drop_unless(&mut self, field: Field, value: u32) -> &mut Self {
        self.0.extend([load(field), compare(value, 1, 0), keep(0)]);
        self
    }

    pub fn drop_unless_any_bit(&mut self, field: Field, bits: u32) -> &mut Self {
        let has_any = SockFilter::new((BPF_JMP | libc::BPF_JSET | BPF_K) as u16, 1, 0, bits);
        let header_len = step(BPF_LDX | BPF_B | libc::BPF_MSH, 0);
        self.0.extend([header_len, load(field), has_any, keep(0)]);
        self
    }

    /// Accepts a packet if the two fields have one value.
    pub fn accept_if_alike(&mut self, one: Field, other: Field) -> &mut Self {
        let alike = SockFilter::new((BPF_JMP | BPF_JEQ | BPF_X) as u16, 0, 1, 0);
        self.0.extend([load(one), step(BPF_MISC | BPF_TAX, 0), load(other), alike, keep(u32::MAX)]);
        self
    }

    /// Drops a netlink message whose 32-bit attribute has this value in the bits of `mask`. The attributes begin at
    /// `start`.
    pub fn drop_if_attribute(&mut self, start: u32, kind: u16, mask: u32, value: u32) -> &mut Self {
        let find = step(BPF_LD | BPF_W | BPF_ABS, (libc::SKF_AD_OFF + libc::SKF_AD_NLATTR) as u32);
        self.0.extend([step(BPF_LD | BPF_IMM, start), step(BPF_LDX | BPF_IMM, kind.into()), find, compare(0, 5, 0)]);
        self.0.extend([step(BPF_MISC | BPF_TAX, 0), step(BPF_LD | BPF_W | BPF_IND, 4)]);
        self.0.extend([
            step(libc::BPF_ALU | libc::BPF_AND | BPF_K, mask.to_be()),
            compare(value.to_be(), 0, 1),
            keep(0),
        ]);
        self
    }

    fn rule(&mut self, tests: &[(Field, u32)], bytes: u32) -> &mut Self {
        for (done, &(field, value)) in tests.iter().enumerate() {
            let to_next_rule = 2 * (tests.len() - done) - 1;
            self.0.extend([load(field), compare(value, 0, to_next_rule as u8)]);
        }
        self.0.push(keep(bytes));
        self
    }

    /// Replaces the socket's filter. A packet that no rule accepts is dropped.
    pub fn attach(&mut self, socket: &impl AsFd) -> io::Result<()> {
        self.0.push(keep(0));
        SockRef::from(socket).attach_filter(&self.0)
    }
}

fn load(field: Field) -> SockFilter {
    let (size, offset) = match field {
        Field::Byte(offset) => (BPF_B, offset),
        Field::Half(offset) => (BPF_H, offset),
        Field::Word(offset) => (BPF_W, offset),
        Field::ByteAfterIpv4Header(offset) => return step(BPF_LD | BPF_B | BPF_IND, offset),
        Field::PacketType => (BPF_W, (libc::SKF_AD_OFF + libc::SKF_AD_PKTTYPE) as u32),
        Field::Link => (BPF_W, (libc::SKF_AD_OFF + libc::SKF_AD_IFINDEX) as u32),
    };
    step(BPF_LD | size | BPF_ABS, offset)
}

fn step(operation: u32, operand: u32) -> SockFilter {
    SockFilter::new(operation as u16, 0, 0, operand)
}

fn compare(value: u32, skip_if_equal: u8, skip_if_not: u8) -> SockFilter {
    SockFilter::new((BPF_JMP | BPF_JEQ | BPF_K) as u16, skip_if_equal, skip_if_not, value)
}

fn keep(bytes: u32) -> SockFilter {
    SockFilter::new((BPF_RET | BPF_K) as u16, 0, 0, bytes)
}
