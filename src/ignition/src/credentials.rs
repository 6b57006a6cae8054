//! Recognises keys, logins and tokens in the text of a file, a unit or a URL.

use glowplug_base::fetch::without_logins;

const KEY: &str = "a key";
const LOGIN: &str = "a password or token";

const KEY_MARKERS: [&str; 7] = [
    "PRIVATE KEY-----",
    "PRIVATE KEY BLOCK-----",
    "PuTTY-User-Key-File",
    "AGE-SECRET-KEY-1",
    "client-key-data",
    "auth_key:",
    "\"auth_keys\"",
];
/// A file whose path has one of these suffixes counts as a secret, whatever it contains.
const SECRET_PATH_SUFFIXES: [&str; 13] = [
    ".key",
    ".p12",
    ".pfx",
    ".keytab",
    ".pgpass",
    "htpasswd",
    "/token",
    ".token",
    "-token",
    "_token",
    "/password",
    "-password",
    ".password",
];
/// A setting whose name has one of these suffixes holds a secret. Names are compared without case
/// or punctuation.
const SECRET_NAME_SUFFIXES: [&str; 16] = [
    "password",
    "passwd",
    "passphrase",
    "passwordhash",
    "token",
    "secret",
    "secretkey",
    "secretaccesskey",
    "accountkey",
    "apikey",
    "authkey",
    "licensekey",
    "privatekey",
    "presharedkey",
    "psk",
    "authpass",
];
/// A setting whose name has one of these prefixes is an on/off switch, or refers to another object.
const HARMLESS_NAME_PREFIXES: [&str; 5] =
    ["automount", "existing", "imagepull", "permit", "nopasswd"];
/// These values turn a setting on or off, or name a source as in nsswitch.conf.
const HARMLESS_VALUES: [&str; 18] = [
    "true", "false", "yes", "no", "on", "off", "0", "1", "null", "none", "x", "files", "compat",
    "sss", "systemd", "usrfiles", "altfiles", "ldap",
];

/// Returns the kind of secret that the file holds, if any.
pub fn in_file(path: &str, text: &str) -> Option<&'static str> {
    let has_secret_path = path.starts_with("/etc/glowplug/secrets/")
        || SECRET_PATH_SUFFIXES
            .iter()
            .any(|suffix| path.ends_with(suffix));
    let is_netrc =
        path.ends_with("netrc") && text.split_whitespace().any(|word| word == "password");
    // A program or a PAM stack is often named after the secret that it handles.
    let is_handler = text.starts_with("#!") || path.starts_with("/etc/pam.d/");
    if has_secret_path && !is_handler && !text.trim().is_empty() {
        Some("a secret")
    } else if is_netrc {
        Some(LOGIN)
    } else {
        in_text(text)
    }
}

/// Returns the kind of secret that the text holds, if any.
pub fn in_text(text: &str) -> Option<&'static str> {
    if KEY_MARKERS.iter().any(|marker| text.contains(marker)) {
        return Some(KEY);
    }
    if text.lines().any(|line| line.trim_end() == "kind: Secret") {
        return Some("a Kubernetes Secret");
    }
    let mut lines = text
        .lines()
        .filter(|line| !line.trim_start().starts_with('#'));
    lines.any(line_has_login).then_some(LOGIN)
}

pub fn is_secret_header(name: &str) -> bool {
    let name = normalized_name(name);
    name.ends_with("authorization") || name == "cookie" || is_secret_name(&name)
}

fn line_has_login(line: &str) -> bool {
    let words: Vec<_> = line.split_whitespace().collect();
    let is_login_command =
        words.contains(&"login") || words.iter().any(|word| word.ends_with("sshpass"));
    let is_curl = line.contains("curl");
    let pair_is_secret = |pair: &[&str]| {
        let (name, value) = (pair[0], unquoted(pair[1]));
        let takes_secret = match name.strip_prefix("--") {
            Some("user" | "creds") => has_password(value),
            Some(flag) => !flag.contains('=') && is_secret_name(&normalized_name(flag)),
            None if name == "-u" => is_curl && has_password(value),
            None => name == "auth_pass" || (name == "-p" && is_login_command),
        };
        takes_secret && !value.starts_with('-') && is_literal(value)
    };
    words
        .iter()
        .any(|word| has_url_password(word) || has_password_hash(word))
        || words.windows(2).any(pair_is_secret)
        || line
            .match_indices([':', '='])
            .any(|(at, _)| is_secret_setting(&line[..at], &line[at + 1..]))
}

/// Returns whether `NAME=VALUE` or `NAME: VALUE` sets a secret. `before` and `after` are the text
/// on each side of the separator.
fn is_secret_setting(before: &str, after: &str) -> bool {
    const MAX_NAME_LETTERS: usize = 64;
    let is_name_letter = |letter: &char| letter.is_ascii_alphanumeric() || "_-./".contains(*letter);
    let before = before.trim_end_matches([' ', '\t', '"', '\'', '\\']);
    let name_len = before
        .chars()
        .rev()
        .take(MAX_NAME_LETTERS)
        .take_while(is_name_letter)
        .count();
    let raw_name = &before[before.len() - name_len..];
    // A path, such as in the volume mount /run/token:/token, is not a setting.
    if raw_name.contains('/') {
        return false;
    }
    let name = normalized_name(raw_name);
    let value = unquoted(after);
    if name.ends_with("authorization") {
        let value = unquoted(value.trim_start_matches('['));
        let credential = ["Basic ", "Bearer ", "token "]
            .iter()
            .find_map(|scheme| value.strip_prefix(scheme));
        return credential.is_some_and(|credential| is_literal(unquoted(credential)));
    }
    if name == "auth" || name.ends_with("dockerconfigjson") {
        return is_base64_login(value);
    }
    (is_secret_name(&name) || raw_name.ends_with("_PASS")) && is_literal(value)
}

fn is_secret_name(name: &str) -> bool {
    SECRET_NAME_SUFFIXES
        .iter()
        .any(|suffix| name.ends_with(suffix))
        && !HARMLESS_NAME_PREFIXES
            .iter()
            .any(|prefix| name.starts_with(prefix))
}

/// Returns whether a value is a literal, and not a variable, template, path, nested map or switch.
fn is_literal(value: &str) -> bool {
    const LONGEST_SWITCH: usize = 8;
    let is_end = |letter: char| letter.is_whitespace() || "\"',;".contains(letter);
    let start: String = value
        .chars()
        .take_while(|&letter| !is_end(letter))
        .take(LONGEST_SWITCH + 1)
        .collect();
    let is_hash = start.starts_with('$')
        && start[1..].starts_with(|next: char| next.is_ascii_digit() || next == 'y')
        && start[1..].contains('$');
    let is_reference = start
        .starts_with(['$', '%', '{', '[', '<', '`', '/', '(', '#', '}', '=', '\\'])
        || start.starts_with("file:");
    !start.is_empty()
        && (is_hash || !is_reference)
        && !HARMLESS_VALUES.contains(&start.to_lowercase().as_str())
}

/// Returns whether `login` is `USER:PASSWORD`, and not a pair of numeric IDs.
fn has_password(login: &str) -> bool {
    login.split_once(':').is_some_and(|(user, password)| {
        is_literal(password) && user != password && user.parse::<u32>().is_err()
    })
}

fn has_url_password(word: &str) -> bool {
    let has_login = word.contains("://") && without_logins(word) != word;
    has_login
        && word.split("://").skip(1).any(|rest| {
            let login = rest.rsplit_once('@').map(|(login, _)| login);
            login
                .and_then(|login| login.split_once(':'))
                .is_some_and(|(_, password)| password.starts_with('%') || is_literal(password))
        })
}

/// Returns whether the word contains a password hash, as in /etc/shadow or an htpasswd file.
fn has_password_hash(word: &str) -> bool {
    [":$5$", ":$6$", ":$y$", ":$2a$", ":$2b$", ":$2y$", ":$apr1$"]
        .iter()
        .any(|marker| word.contains(marker))
}

/// Returns whether the value is `USER:PASSWORD` in base64, like a container registry's `auth`
/// field.
fn is_base64_login(value: &str) -> bool {
    use base64::prelude::*;
    const MAX_LETTERS: usize = 1024;
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/".contains(byte);
    let mut encoded: Vec<u8> = value
        .bytes()
        .take(MAX_LETTERS)
        .take_while(is_base64)
        .collect();
    encoded.truncate(encoded.len() - encoded.len() % 4);
    BASE64_STANDARD
        .decode(encoded)
        .is_ok_and(|login| login.contains(&b':') && login.is_ascii())
}

/// Strips the spaces and the opening quote before a value.
fn unquoted(value: &str) -> &str {
    let value = value.trim_start();
    ["\\\"", "\"", "'"]
        .iter()
        .find_map(|quote| value.strip_prefix(quote))
        .unwrap_or(value)
}

fn normalized_name(name: &str) -> String {
    let letters = name.chars().filter(char::is_ascii_alphanumeric);
    letters.map(|letter| letter.to_ascii_lowercase()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logins_are_found_in_the_usual_formats() {
        for text in [
            r#"{"auths":{"registry.example.com":{"auth":"dXNlcjpodW50ZXIy"}}}"#,
            r#"{"auths": {"r": {"identitytoken": "abc"}}}"#,
            "[plugins.cri.registry.configs.\"r\".auth]\n  password = 'hunter2'",
            "auth = \"dXNlcjpwdw==\"",
            "[host.\"https://r\".header]\nauthorization = [\"Basic dXNlcjpwdw==\"]",
            "users:\n- user:\n    token: abcdef.0123456789abcdef",
            "Environment=\"HTTPS_PROXY=http://me:p@ss@proxy:3128\"",
            "aws_secret_access_key = wJalrXUtnFEMI",
            "DB_PASS=hunter2",
            "https://me:%40hunter2@example.com",
            "apiVersion: v1\nkind: Secret\ndata: {a: Yg==}",
            "[WireGuard]\nPrivateKey=yAnz5TF+lXXJ",
            "node.session.auth.password = hunter2",
            "ExecStart=/usr/bin/docker login -u me -p hunter2 r.example.com",
            "ExecStart=/opt/tailscale up --authkey tskey-abc",
            "curl -u me:hunter2 https://example.com",
            "curl -H 'Authorization: Bearer abc' https://example.com",
            "core:$6$salt$hash:19000::::::",
            "password_hash: $6$salt$hash",
            "-----BEGIN PGP PRIVATE KEY BLOCK-----",
        ] {
            assert!(in_text(text).is_some(), "{text}");
        }
        assert!(in_file("/root/.netrc", "machine r login me password hunter2").is_some());
        assert!(in_file("/etc/agent/token", "abc").is_some());
    }

    #[test]
    fn settings_that_only_mention_secrets_pass() {
        for text in [
            "PasswordAuthentication no\nPermitRootLogin prohibit-password",
            "passwd: files usrfiles sss",
            "password required pam_unix.so",
            "core ALL=(ALL) NOPASSWD: ALL",
            "# password = \"example\"",
            "password = \"\"\nauth = \"\"\ntoken:",
            r#"{"auths": {}, "auth": "none", "credHelpers": {"r": "ecr-login"}}"#,
            "password_file: /etc/pw\nbearer_token_file: token\nPrivateKeyFile=/etc/wg",
            "TOKEN=$(cat /run/token)\nPASSWORD=\"${PASSWORD}\"\nsecret: {name: a}",
            "automountServiceAccountToken: false\nauthorization:\n  mode: Webhook",
            "docker login -u me --password-stdin r\ndocker run -u 1000:1000 -p 80:80 -v /run/token:/token a",
            "ssh://git@example.com/a https://r:5000/a@sha256:00 http://me:$PW@proxy",
            "-----BEGIN CERTIFICATE-----",
        ] {
            assert_eq!(in_text(text), None, "{text}");
        }
        assert_eq!(in_file("/opt/bin/get-token", "#!/bin/sh\ncat /run/a"), None);
    }

    #[test]
    fn a_long_line_is_scanned_in_linear_time() {
        let started = std::time::Instant::now();
        for part in ["token:/", "auth:", "é=", "-u a ", "a://"] {
            in_text(&part.repeat(200_000));
        }
        assert!(started.elapsed().as_secs() < 30);
    }
}
