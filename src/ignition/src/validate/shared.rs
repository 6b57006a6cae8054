//! Checks the parts of a config that have the same form in specs 2 and 3.

use super::common::{distinct, require};
use super::{disks, resources};
use crate::model::{Config, Group, Ignition, Key, Passwd, Proxy, Section, User};
use crate::problems::At;
use crate::version::Spec;

pub fn check(top: &At<'_, Config>, spec: Spec) {
    resources::check(top, spec);
    proxy(&top.get(Config::ignition).get(Ignition::proxy), spec);
    let passwd = top.get(Config::passwd);
    for user in distinct(&passwd, Passwd::users) {
        require(&user, User::name);
        account(&user);
    }
    for group in distinct(&passwd, Passwd::groups) {
        require(&group, Group::name);
        if group.should_exist != Some(false) {
            account_fields(&group, &[Group::name, Group::password_hash]);
        }
    }
    disks::disks_and_arrays(&top.get(Config::storage));
}

fn proxy(proxy: &At<'_, Proxy>, spec: Spec) {
    for (key, is_for_https) in [(Proxy::http_proxy, false), (Proxy::https_proxy, true)] {
        let written = (key.get)(proxy).as_deref();
        let Some(url) = written.filter(|url| !url.is_empty() || spec != Spec::Legacy) else {
            continue;
        };
        let is_plain = proxy
            .check(key, resources::web_url(url))
            .is_some_and(|url| url.scheme == "http");
        proxy.warn_if(
            is_plain && is_for_https,
            key,
            "the proxy for HTTPS is reached by plain HTTP",
        );
    }
    distinct(proxy, Proxy::no_proxy);
}

pub fn account(user: &At<'_, User>) {
    distinct(user, User::ssh_authorized_keys);
    distinct(user, User::groups);
    if user.should_exist != Some(false) {
        let keys = [
            User::name,
            User::password_hash,
            User::gecos,
            User::home_dir,
            User::shell,
        ];
        account_fields(user, &keys);
    }
}

fn account_fields<S: Section>(entry: &At<'_, S>, keys: &[Key<S, String>]) {
    for &key in keys {
        entry.error_if(
            (key.get)(entry).contains([':', '\n']),
            key,
            "an account's field cannot hold a colon or a line break; in YAML, write |- instead of |",
        );
    }
}
