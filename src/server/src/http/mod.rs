//! The server's three HTTP ports. `listener` accepts connections and enforces their limits, and the
//! other modules answer the requests.

mod admin;
mod boots;
mod diagnostics;
mod enrolment;
mod files;
pub mod listener;
pub mod media;
mod metrics;
mod open_file;
mod page;
mod plain;
mod polls;
mod reporter;
mod response;
mod secure;
mod snapshots;
pub mod tls;

use std::sync::Arc;

use tokio::net::TcpListener;

use super::shared::Server;

const MAX_CONNECTIONS: [usize; 3] = [4096, 4096, 256];

/// Starts serving. `ports` holds the plain port, the TLS port and the admin port, in that order.
/// `max_open_files` is the process's limit on file descriptors.
pub fn start(server: &Arc<Server>, ports: [TcpListener; 3], max_open_files: u64) {
    let routes = [plain::routes(), secure::routes(), admin::routes()];
    for (index, (port, routes)) in ports.into_iter().zip(routes).enumerate() {
        // A download holds a file open as well as its socket.
        let max_connections = MAX_CONNECTIONS[index].min(max_open_files as usize / 5);
        let tls = (index == 1).then(|| server.clone());
        tokio::spawn(listener::serve(
            port,
            routes.with_state(server.clone()),
            tls,
            max_connections,
        ));
    }
}
