//! Lists the versions on a mirror, from its folder or from a file server's index page.

use std::collections::BTreeSet;

use glowplug_base::fetch::{Fetcher, Location};
use glowplug_base::sys::files;

const MAX_LISTING_BYTES: u64 = 1 << 20;

/// Returns an empty set if the mirror provides no listing.
pub fn versions(fetcher: &Fetcher, base: &Location) -> BTreeSet<String> {
    let names = match base {
        Location::Path(folder) => files::entries(folder)
            .iter()
            .map(|path| files::name_of(path))
            .collect(),
        Location::Url(_) => links(&String::from_utf8_lossy(
            &fetcher
                .read(&base.child(""), MAX_LISTING_BYTES)
                .unwrap_or_default(),
        )),
    };
    let is_version = |name: &String| {
        name.split('.')
            .map(|number| number.parse::<u32>().is_ok())
            .eq([true; 3])
    };
    names.into_iter().filter(is_version).collect()
}

/// Returns the last path segment of each link on an HTML page.
fn links(page: &str) -> Vec<String> {
    let targets = page
        .split("href=\"")
        .skip(1)
        .filter_map(|rest| rest.split('"').next());
    targets
        .filter_map(|target| target.trim_end_matches('/').rsplit('/').next())
        .map(str::to_owned)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn links_are_read_relative_or_absolute() {
        let page = "<pre>\n<a href=\"3227.2.0/\">3227.2.0/</a>\n<a href=\"/assets/flatcar/4459.2.1\">new</a>\n</pre>";
        assert_eq!(super::links(page), ["3227.2.0", "4459.2.1"]);
    }
}
