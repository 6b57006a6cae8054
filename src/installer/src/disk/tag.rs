//! Parses device names such as /dev/disk/by-label/data.

/// The kinds of device name that come from a disk's contents rather than from its hardware.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    PartitionLabel,
    PartitionGuid,
    Label,
    Uuid,
}

pub fn parse(name: &str) -> Option<(Tag, String)> {
    let (kind, value) = name.strip_prefix("/dev/disk/by-")?.split_once('/')?;
    let tag = [
        ("partlabel", Tag::PartitionLabel),
        ("partuuid", Tag::PartitionGuid),
        ("label", Tag::Label),
        ("uuid", Tag::Uuid),
    ]
    .into_iter()
    .find(|(known, _)| *known == kind)?
    .1;
    // udev escapes a space as \x20 and a slash as \x2f.
    let value =
        percent_encoding::percent_decode_str(&value.replace('%', "%25").replace("\\x", "%"))
            .decode_utf8_lossy()
            .into_owned();
    Some((tag, value))
}
