//! Read-only TFTP, for the boot loaders and what they load.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UdpSocket;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout, timeout_at};

use super::loaders::Content;
use crate::shared::Server;

const READ: [u8; 2] = [0, 1];
const DATA: [u8; 2] = [0, 3];
const ACK: [u8; 2] = [0, 4];
const ERROR: [u8; 2] = [0, 5];
const OPTIONS_ACK: [u8; 2] = [0, 6];
const NOT_FOUND: &[u8] = b"\0\x05\0\x01only boot loaders' files are served, for reading\0";
const DEFAULT_BLOCK_BYTES: usize = 512;
/// A block of this size fits in one Ethernet frame, even inside a tunnel.
const MAX_BLOCK_BYTES: usize = 1400;
const TRIES: u32 = 5;
const RESEND_AFTER: Duration = Duration::from_secs(1);
/// A transfer gets this much time for each part of the file of this many bytes.
const TRANSFER_DEADLINE: (Duration, usize) = (Duration::from_secs(120), 4 << 20);

static TRANSFERS: Semaphore = Semaphore::const_new(1024);

struct Request {
    name: String,
    block_bytes: Option<usize>,
    wants_size: bool,
}

impl Request {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let words = bytes.strip_prefix(&READ)?.split(|&byte| byte == 0);
        // Old ROMs add a byte of 255 to the name.
        let words: Vec<_> = words
            .map(|word| {
                String::from_utf8_lossy(word.strip_suffix(&[255]).unwrap_or(word)).to_lowercase()
            })
            .collect();
        let (options, _) = words.get(2..)?.as_chunks::<2>();
        let option = |name: &str| {
            options
                .iter()
                .find(|[option_name, _]| option_name == name)
                .map(|[_, value]| value)
        };
        let block_bytes = option("blksize").and_then(|value| value.parse::<usize>().ok());
        Some(Self {
            name: words[0].trim_start_matches('/').to_owned(),
            block_bytes: block_bytes
                .filter(|&size| size >= 8)
                .map(|size| size.min(MAX_BLOCK_BYTES)),
            wants_size: option("tsize").is_some(),
        })
    }
}

pub async fn serve(server: Arc<Server>, socket: UdpSocket, server_address: Ipv4Addr) {
    let mut buffer = [0; 1024];
    loop {
        let Ok((count, from)) = socket.recv_from(&mut buffer).await else {
            continue;
        };
        // An error is never answered, because two peers could then exchange errors for ever.
        if buffer[..count].starts_with(&ERROR) || !server.loader_requests.allows(from.ip()) {
            continue;
        }
        let request = Request::parse(&buffer[..count]);
        let open = |name: &str| server.loaders.open(name, &server.fleet().cluster);
        let Some((file, request)) =
            request.and_then(|request| Some((open(&request.name)?, request)))
        else {
            let _ = socket.send_to(NOT_FOUND, from).await;
            continue;
        };
        // Firmware that gets no answer asks again.
        if let Ok(permit) = TRANSFERS.try_acquire() {
            tokio::spawn(async move {
                let deadline = TRANSFER_DEADLINE.0 * (1 + file.len() / TRANSFER_DEADLINE.1) as u32;
                let _ = timeout(deadline, transfer(server_address, from, &request, &file)).await;
                drop(permit);
            });
        }
    }
}

async fn transfer(
    server_address: Ipv4Addr,
    to: SocketAddr,
    request: &Request,
    file: &Content,
) -> Option<()> {
    let socket = UdpSocket::bind((server_address, 0)).await.ok()?;
    socket.connect(to).await.ok()?;
    let options = [
        request
            .wants_size
            .then(|| format!("tsize\0{}\0", file.len())),
        request.block_bytes.map(|size| format!("blksize\0{size}\0")),
    ];
    let options: String = options.into_iter().flatten().collect();
    if !options.is_empty() {
        deliver(&socket, &[&OPTIONS_ACK, options.as_bytes()].concat(), 0).await?;
    }
    let size = request.block_bytes.unwrap_or(DEFAULT_BLOCK_BYTES);
    // A short block ends the file, so the last block may have to be empty.
    for index in 0..=file.len() / size {
        let (number, block) = ((index + 1) as u16, file.block(index * size, size)?);
        deliver(
            &socket,
            &[&DATA, &number.to_be_bytes(), &block[..]].concat(),
            number,
        )
        .await?;
    }
    Some(())
}

/// Sends a packet until it is acknowledged. An error from the client is not logged, because UEFI
/// normally asks for the size, aborts with an error, and asks again.
async fn deliver(socket: &UdpSocket, packet: &[u8], number: u16) -> Option<()> {
    let (wanted, mut buffer) = ([ACK, number.to_be_bytes()].concat(), [0; 128]);
    for _ in 0..TRIES {
        socket.send(packet).await.ok()?;
        let until = Instant::now() + RESEND_AFTER;
        // An acknowledgement of an earlier block causes no resend, or every block would be sent
        // twice.
        while let Ok(received) = timeout_at(until, socket.recv(&mut buffer)).await {
            match &buffer[..received.ok()?] {
                answer if answer.starts_with(&wanted) => return Some(()),
                answer if answer.starts_with(&ERROR) => return None,
                _ => {}
            }
        }
    }
    None
}
