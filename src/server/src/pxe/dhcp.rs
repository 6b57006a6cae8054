//! Builds a proxy DHCP server's replies, as pure functions of the firmware's requests.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use glowplug_base::mac::Mac;
use glowplug_base::sys::architecture::Architecture;
use glowplug_installer::net::dhcp_message::option::{END, KIND, SERVER};
use glowplug_installer::net::dhcp_message::{
    ACK, COOKIE, DISCOVER, MIN_BYTES, OFFER, OPTIONS_START, REQUEST, read_options,
};

const VENDOR_OPTIONS: u8 = 43;
const VENDOR_CLASS: u8 = 60;
const USER_CLASS: u8 = 77;
const RELAY_INFORMATION: u8 = 82;
const ARCHITECTURE: u8 = 93;
const MACHINE_ID: u8 = 97;
const IPXE_FEATURES: u8 = 175;
const IPXE_HAS_HTTP: u8 = 19;
/// Tells the firmware to boot the named file, with no menu and no search for a boot server.
const SKIP_DISCOVERY: [u8; 4] = [6, 1, 8, END];
const BROADCAST_FLAG: u8 = 0x80;
const FILE: std::ops::Range<usize> = 108..236;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Firmware {
    Bios,
    Uefi(Architecture),
    /// UEFI that boots by HTTP.
    Http(Architecture),
    Ipxe,
}

pub struct BootRequest {
    pub mac: Mac,
    /// The address of the relay agent that forwarded the request from another network.
    pub relay: Option<Ipv4Addr>,
    fixed: Vec<u8>,
    options: BTreeMap<u8, Vec<u8>>,
    class: &'static str,
    is_discovery: bool,
}

impl BootRequest {
    /// Returns None unless network-boot firmware sent the message, and it has the type that this
    /// port expects.
    pub fn parse(bytes: &[u8], is_discovery: bool) -> Option<Self> {
        let (fixed, rest) = bytes.split_at_checked(OPTIONS_START)?;
        let mut options = BTreeMap::new();
        read_options(rest, &mut options)?;
        let kind = if is_discovery { DISCOVER } else { REQUEST };
        if fixed[..3] != [1, 1, 6] || fixed[236..] != COOKIE || options.get(&KIND)?[..] != [kind] {
            return None;
        }
        let vendor_class = options.get(&VENDOR_CLASS)?;
        let relay = Ipv4Addr::from(*fixed[24..].first_chunk::<4>()?);
        if relay.is_loopback() || relay.is_multicast() || relay.is_broadcast() {
            return None;
        }
        Some(Self {
            mac: Mac(fixed[28..34].try_into().ok()?),
            relay: (!relay.is_unspecified()).then_some(relay),
            class: ["PXEClient", "HTTPClient"]
                .into_iter()
                .find(|class| vendor_class.starts_with(class.as_bytes()))?,
            fixed: fixed.to_vec(),
            options,
            is_discovery,
        })
    }

    /// Whether the request comes from an iPXE with HTTP support. iPXE asks again once it is loaded,
    /// and would otherwise be offered itself for ever.
    fn is_ipxe_with_http(&self) -> bool {
        let mut features = BTreeMap::new();
        self.options
            .get(&IPXE_FEATURES)
            .and_then(|bytes| read_options(bytes, &mut features));
        self.options
            .get(&USER_CLASS)
            .is_some_and(|class| class == b"iPXE")
            && features.contains_key(&IPXE_HAS_HTTP)
    }

    /// Returns the number that IANA gives the firmware's processor architecture type.
    pub fn architecture(&self) -> u16 {
        let code = self.options.get(&ARCHITECTURE);
        (code.and_then(|bytes| bytes.first_chunk())).map_or(0, |&bytes| u16::from_be_bytes(bytes))
    }

    pub fn firmware(&self) -> Option<Firmware> {
        Some(match self.architecture() {
            0 | 7 | 9 | 11 if self.is_ipxe_with_http() => Firmware::Ipxe,
            0 => Firmware::Bios,
            7 | 9 => Firmware::Uefi(Architecture::X86_64),
            11 => Firmware::Uefi(Architecture::Aarch64),
            16 => Firmware::Http(Architecture::X86_64),
            19 => Firmware::Http(Architecture::Aarch64),
            _ => return None,
        })
    }

    /// Returns None if the file's name is too long for the message.
    pub fn answer(&self, server_address: Ipv4Addr, file: &str) -> Option<Vec<u8>> {
        // The file name goes only in its fixed field, because old ROMs read past the end of option
        // 67.
        let mut bytes = vec![0; OPTIONS_START];
        bytes[..44].copy_from_slice(&self.fixed[..44]);
        (bytes[0], bytes[3]) = (2, 0);
        // The offer holds no address for a relay agent to send it to.
        if self.is_discovery && self.relay.is_some() {
            bytes[10] |= BROADCAST_FLAG;
        }
        bytes[16..20].fill(0);
        bytes[20..24].copy_from_slice(&server_address.octets());
        bytes[FILE].get_mut(..=file.len())?[..file.len()].copy_from_slice(file.as_bytes());
        bytes[236..].copy_from_slice(&COOKIE);
        let mut add =
            |code: u8, value: &[u8]| bytes.extend([&[code, value.len() as u8], value].concat());
        add(KIND, &[if self.is_discovery { OFFER } else { ACK }]);
        add(SERVER, &server_address.octets());
        add(VENDOR_CLASS, self.class.as_bytes());
        if let Some(id) = self.options.get(&MACHINE_ID).filter(|id| id.len() == 17) {
            add(MACHINE_ID, id);
        }
        // Only a BIOS gets this option. Some UEFI firmware ignores an offer that has it, and
        // without it asks on port 4011.
        if self.architecture() == 0 {
            add(VENDOR_OPTIONS, &SKIP_DISCOVERY);
        }
        // A relay agent may drop a reply that does not end with its own option (RFC 3046).
        let relay_information = self.options.get(&RELAY_INFORMATION).into_iter();
        for part in relay_information.flat_map(|value| value.chunks(255)) {
            add(RELAY_INFORMATION, part);
        }
        bytes.push(END);
        bytes.resize(bytes.len().max(MIN_BYTES), 0);
        Some(bytes)
    }
}
