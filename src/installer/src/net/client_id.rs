//! Makes the installed system identify itself to DHCP servers as PXE firmware and the installer do:
//! by its MAC address. By default networkd derives its identifiers from the machine id, and a server
//! such as Kea withholds a reserved address while that is leased under another identifier.

/// The settings for a networkd unit.
pub const NETWORKD_SETTINGS: &str =
    "[DHCPv4]\nClientIdentifier=mac\n[DHCPv6]\nDUIDType=link-layer\n";

/// The path and text of NetworkManager's defaults for every connection. Its `mac` IAID is the same
/// as the installer's.
pub const NETWORK_MANAGER_DEFAULTS: (&str, &str) = (
    "/etc/NetworkManager/conf.d/10-glowplug-dhcp.conf",
    "[connection-glowplug]\nipv4.dhcp-client-id=mac\nipv6.dhcp-duid=ll\nipv6.dhcp-iaid=mac\n",
);
