//! The location of an input, which is a path or a URL.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Context, Result, bail};
use reqwest::Url;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Path(PathBuf),
    Url(Url),
}

impl FromStr for Location {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_scheme = |word: &str| {
            word.chars()
                .all(|character| character.is_ascii_alphanumeric())
        };
        if !text
            .split_once("://")
            .is_some_and(|(scheme, _)| is_scheme(scheme))
        {
            return Ok(Self::Path(text.into()));
        }
        let url = Url::parse(text).context("it is not a valid URL")?;
        match url.scheme() {
            "http" | "https" => Ok(Self::Url(url)),
            "file" => Ok(Self::Path(
                url.to_file_path()
                    .ok()
                    .context("a file URL must start with file:///")?,
            )),
            scheme => bail!("the scheme {scheme} is not supported; use http, https or a path"),
        }
    }
}

impl Location {
    /// Returns the entry `name` of this folder. In a URL, `name` is escaped so that it stays one
    /// path segment.
    pub fn child(&self, name: &str) -> Self {
        match self.clone() {
            Self::Path(path) => Self::Path(path.join(name)),
            Self::Url(mut url) => {
                if let Ok(mut segments) = url.path_segments_mut() {
                    segments.pop_if_empty().push(name);
                }
                Self::Url(url)
            }
        }
    }

    /// Returns the last segment of the path, without percent-decoding it.
    pub fn file_name(&self) -> String {
        match self {
            Self::Path(path) => crate::sys::files::name_of(path),
            Self::Url(url) => url.path().rsplit('/').next().unwrap_or_default().to_owned(),
        }
    }

    pub fn sibling(&self, name: &str) -> Self {
        match self.clone() {
            Self::Path(path) => Self::Path(path.with_file_name(name)),
            Self::Url(mut url) => {
                if let Ok(mut segments) = url.path_segments_mut() {
                    segments.pop().push(name);
                }
                Self::Url(url)
            }
        }
    }

    /// Returns the location of this file's detached signature.
    pub fn signature(&self) -> Self {
        match self.clone() {
            Self::Path(path) => Self::Path(path.with_added_extension("sig")),
            Self::Url(mut url) => {
                url.set_path(&format!("{}.sig", url.path()));
                Self::Url(url)
            }
        }
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => path.display().fmt(formatter),
            Self::Url(url) => formatter.write_str(&redacted(url)),
        }
    }
}

/// Formats a URL for logs. Hides the credentials and every query value except the labels that
/// Matchbox matches on.
pub fn redacted(url: &Url) -> String {
    let mut shown = url.clone();
    if !url.username().is_empty() || url.password().is_some() {
        let _ = (shown.set_username("***"), shown.set_password(None));
    }
    let query = url.query().map(|query| {
        let pairs = query.split('&').map(|pair| match pair.split_once('=') {
            Some(("mac" | "uuid" | "os", _)) => pair.to_owned(),
            Some((key, _)) => format!("{key}=***"),
            None => "***".to_owned(),
        });
        pairs.collect::<Vec<_>>().join("&")
    });
    shown.set_query(query.as_deref());
    shown.into()
}

/// Hides the credentials of every URL in `text`. A password may contain any character except
/// whitespace.
pub fn without_logins(text: &str) -> String {
    let hide_login = |word: &str| {
        let hidden = word.split_once("://").and_then(|(before, rest)| {
            let (login, after) = rest.rsplit_once('@')?;
            // In `host:8080/a@b` and `host/a@b`, the `@` is part of the path.
            let is_path = login.split_once('/').is_some_and(|(host, _)| {
                host.rsplit_once(':')
                    .is_none_or(|(_, port)| port.ends_with(']') || port.parse::<u16>().is_ok())
                    && !host.contains('@')
            });
            (!is_path).then(|| format!("{before}://***@{after}"))
        });
        hidden.unwrap_or_else(|| word.to_owned())
    };
    text.split_inclusive(char::is_whitespace)
        .map(hide_login)
        .collect()
}

pub fn web_url(text: &str) -> Result<Url> {
    Url::parse(text)
        .ok()
        .filter(|url| matches!(url.scheme(), "http" | "https"))
        .context("expected an http or https URL")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_in_a_url_are_not_shown() {
        let location: Location = "https://me:hunter2@example.com/i?mac=aa-bb&token=abc&xyz"
            .parse()
            .unwrap();
        assert_eq!(
            location.to_string(),
            "https://***@example.com/i?mac=aa-bb&token=***&***"
        );
    }

    #[test]
    fn logins_are_hidden_in_any_text() {
        for login in ["me:pw", "token", "me:p@w", "me:p/w#?"] {
            let text = format!("bad 'x=http://{login}@proxy:3128/'\nnext");
            assert_eq!(
                without_logins(&text),
                "bad 'x=http://***@proxy:3128/'\nnext"
            );
        }
        let plain = "http://a:80/getty@1 http://a/b@c file:///a@b me@example.com";
        assert_eq!(without_logins(plain), plain);
    }

    #[test]
    fn names_stay_one_segment_with_or_without_a_final_slash() {
        for base in ["http://example.com/a", "HTTP://example.com/a/"] {
            let image = base
                .parse::<Location>()
                .unwrap()
                .child("1?x#y/z")
                .child("image");
            assert_eq!(
                image.signature().to_string(),
                "http://example.com/a/1%3Fx%23y%2Fz/image.sig"
            );
            assert_eq!(
                image.sibling("key").to_string(),
                "http://example.com/a/1%3Fx%23y%2Fz/key"
            );
        }
    }
}
