//! TCP sockets for the lab's own clients and servers, whose threads block on them.

use std::net::{Shutdown, SocketAddr};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use socket2::{Domain, Socket, Type};

/// Closing it leaves nothing in the kernel.
pub fn tcp_socket(family: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(family), Type::STREAM, None).unwrap();
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    socket.set_tcp_nodelay(true).unwrap();
    socket
}

/// The sockets on which some threads block. Dropping it wakes those threads, and lets them open no more.
#[derive(Default)]
pub struct OpenSockets(Registry);

/// Those threads' handle on an [`OpenSockets`].
#[derive(Clone, Default)]
pub struct Registry(Arc<Mutex<RegistryState>>);

#[derive(Default)]
struct RegistryState {
    sockets: Vec<Arc<Socket>>,
    closed: bool,
}

impl OpenSockets {
    pub fn registry(&self) -> Registry {
        self.0.clone()
    }
}

impl Registry {
    /// `None` once the owner has been dropped.
    pub fn add(&self, socket: Socket) -> Option<Arc<Socket>> {
        let (mut state, socket) = (self.0.lock().unwrap(), Arc::new(socket));
        (!state.closed).then(|| {
            state.sockets.push(socket.clone());
            socket
        })
    }

    pub fn remove(&self, socket: &Arc<Socket>) {
        self.0.lock().unwrap().sockets.retain(|other| !Arc::ptr_eq(other, socket));
    }

    pub fn latest(&self) -> Arc<Socket> {
        let latest = self.0.lock().unwrap().sockets.last().cloned();
        latest.expect("the client has no connection")
    }
}

impl Drop for OpenSockets {
    fn drop(&mut self) {
        let mut state = self.0.0.lock().unwrap();
        state.closed = true;
        for socket in state.sockets.drain(..) {
            socket.shutdown(Shutdown::Read).ok();
        }
    }
}
