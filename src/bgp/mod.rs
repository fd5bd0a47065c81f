//! A BGP-4 speaker that only announces, with BFD. Start at [`Speaker`].
//!
//! It dials out, so it never needs port 179, and it keeps nothing that a router sends. Each peer has a thread, which
//! feeds two state machines that do no I/O of their own:
//!
//! ```text
//!   Speaker ── routes ──► peer ──► session ──► decode, encode
//!           ◄── view ───   │  └──► bfd
//!                          └─────► sockets
//! ```

#[cfg(feature = "bench")]
pub mod bench;
mod bfd;
mod decode;
mod encode;
mod error;
mod peer;
mod session;
mod sockets;
mod speaker;
pub mod trial;

pub use peer::PeerView;
pub use session::{Ending, State};
pub use speaker::Speaker;
