//! Recognises the device names of a config's arrays and encrypted volumes.

pub fn is_array_name(name: &str, array: &str) -> bool {
    ["", "/dev/md/", "/dev/disk/by-id/md-name-any:"]
        .iter()
        .any(|prefix| name.strip_prefix(prefix) == Some(array))
}

pub fn is_volume_name(name: &str, volume: &str) -> bool {
    ["", "/dev/mapper/", "/dev/disk/by-id/dm-name-"]
        .iter()
        .any(|prefix| name.strip_prefix(prefix) == Some(volume))
}
