//! Names such as /dev/disk/by-label/data.

/// The kinds of name that come from what is on a disk rather than from the disk.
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
    // udev writes a space or a slash as \x20 or \x2f.
    let value =
        percent_encoding::percent_decode_str(&value.replace('%', "%25").replace("\\x", "%"))
            .decode_utf8_lossy()
            .into_owned();
    Some((tag, value))
}
