//! A client for etcd's JSON gateway, which serves the v3 gRPC API under `/v3/` on the client port.
//!
//! etcd 3.4, 3.5 and 3.6 agree on everything that is used here. The gateway writes 64-bit integers
//! as strings, and leaves out fields that have their default value.

use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use base64::prelude::*;
use serde::de::{DeserializeOwned, Error as _, IgnoredAny};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};
use tracing::debug;

use glowplug_base::fetch::{
    Fetcher, Method, Request, RetryError, Status, Url, poll_until_ready, redacted,
};
use glowplug_base::text;
use glowplug_cluster::etcd_copy::EtcdAlarm;

use super::alarm::Alarm;
use super::membership::Member;

const MAX_RESPONSE_BYTES: u64 = 1 << 20;
const MAX_RANGE_BYTES: u64 = 64 << 20;
const MAX_METRICS_BYTES: u64 = 16 << 20;
/// How long a compaction or a defragmentation may take. etcd answers only when it has finished.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(600);
const DISARM_TIMEOUT: Duration = Duration::from_secs(30);
const EXCEPT_NOSPACE: &str = "?exclude=NOSPACE";
const QUOTA_METRIC: &str = "etcd_server_quota_backend_bytes ";
const DEFAULT_QUOTA_BYTES: u64 = 2 << 30;
/// How long a health check is retried while etcd is briefly unavailable, as in a leader election.
const HEALTH_RETRY_TIMEOUT: Duration = Duration::from_secs(5);

/// The gRPC status code `FAILED_PRECONDITION`.
const FAILED_PRECONDITION: u32 = 9;
/// The gRPC status code `UNAVAILABLE`.
const UNAVAILABLE: u32 = 14;

// Several of etcd's errors share a status code, so etcd's own client also tells them apart by their
// exact messages. These come from api/v3rpc/rpctypes/error.go.

/// Every error of etcd itself starts with this, and no error of the gRPC connection does.
const ETCD_ERROR_PREFIX: &str = "etcdserver:";
/// `ErrGRPCLearnerNotReady`, which has the code `FAILED_PRECONDITION`.
const LEARNER_NOT_READY: &str =
    "etcdserver: can only promote a learner member which is in sync with leader";
/// `ErrGRPCNotSupportedForLearner`. Its code is `UNAVAILABLE` until etcd 3.5, and
/// `FAILED_PRECONDITION` from 3.6.
const NOT_SUPPORTED_FOR_LEARNER: &str = "etcdserver: rpc not supported for learner";
/// `ErrGRPCCompacted`.
const ALREADY_COMPACTED: &str = "etcdserver: mvcc: required revision has been compacted";

/// The gateway of one etcd member.
pub struct Gateway {
    fetcher: Fetcher,
    client_url: Url,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MemberStatus {
    pub header: ResponseHeader,
    pub version: String,
    #[serde(rename = "dbSize", deserialize_with = "integer")]
    pub database_bytes: u64,
    #[serde(rename = "dbSizeInUse", deserialize_with = "integer")]
    pub database_bytes_in_use: u64,
    /// The leader's member id, or 0 if there is no leader.
    #[serde(rename = "leader", deserialize_with = "integer")]
    pub leader_id: u64,
    errors: Vec<String>,
}

impl MemberStatus {
    /// The alarms of the whole cluster, as far as this member knows them.
    pub fn alarms(&self) -> Vec<Alarm> {
        let errors = self.errors.iter();
        errors.filter_map(|error| Alarm::parse(error)).collect()
    }
}

#[derive(Debug, Default, Deserialize)]
pub struct ResponseHeader {
    /// The id of the member that answered.
    #[serde(deserialize_with = "integer")]
    pub member_id: u64,
    #[serde(default, deserialize_with = "integer")]
    pub revision: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Promotion {
    Promoted,
    /// The learner does not have enough of the leader's log yet.
    NotCaughtUp,
}

/// An error that etcd's gRPC API returned.
#[derive(Debug, Deserialize)]
struct RpcError {
    code: u32,
    message: String,
}

impl fmt::Display for RpcError {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&text::excerpt(&self.message))
    }
}

impl std::error::Error for RpcError {}

/// etcd answered, but the request never reached its gRPC API. A disabled gateway answers 404. While
/// etcd's own authentication is enabled, the gateway answers 400 to any client certificate that has
/// a common name, as glowplug's does. It answers 503 if etcd's serving certificate is not also valid
/// for clients, because the gateway connects with that certificate.
#[derive(Debug)]
struct GatewayUnavailable(Status);

impl fmt::Display for GatewayUnavailable {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            out,
            "etcd's JSON gateway answered HTTP {}; glowplug needs enable-grpc-gateway on, a cert-file that is also valid for clients, and etcd's user authentication off",
            self.0
        )
    }
}

impl std::error::Error for GatewayUnavailable {}

/// Reads an integer that is either a string, as the gateway writes it, or a number, as the peer
/// port does.
pub fn integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match Value::deserialize(deserializer)? {
        Value::String(digits) => digits.parse().map_err(D::Error::custom),
        number => u64::deserialize(number).map_err(D::Error::custom),
    }
}

fn parse_response<T: DeserializeOwned>(status: Status, body: &[u8]) -> Result<T> {
    if status.is_success() {
        return serde_json::from_slice(body)
            .map_err(|error| anyhow!("invalid response from etcd: {error}"));
    }
    Err(match serde_json::from_slice::<RpcError>(body) {
        Ok(error) if error.code != UNAVAILABLE || error.message.starts_with(ETCD_ERROR_PREFIX) => {
            error.into()
        }
        // The gateway also answers `UNAVAILABLE` when it cannot connect to its own member.
        _ => GatewayUnavailable(status).into(),
    })
}

impl Gateway {
    pub fn new(fetcher: Fetcher, client_url: Url) -> Self {
        Self {
            fetcher,
            client_url,
        }
    }

    /// Sends one request, with no retry.
    fn call<T: DeserializeOwned>(&self, path: &str, body: &Value) -> Result<T> {
        self.call_with_limit(path, body, MAX_RESPONSE_BYTES)
    }

    fn call_with_limit<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &Value,
        max_bytes: u64,
    ) -> Result<T> {
        let url = self.client_url.join(path)?;
        debug!("calling etcd at {}", redacted(&url));
        let request = Request::new(Method::Post, url).body("application/json", body.to_string());
        let reply = self.fetcher.exchange_any_status(&request, max_bytes)?;
        parse_response(reply.status, &reply.body)
    }

    /// Returns the first `limit` keys from `start` and before `end`, with their values.
    pub fn range(&self, start: &str, end: &str, limit: usize) -> Result<Vec<(String, Vec<u8>)>> {
        #[derive(Deserialize)]
        struct Entry {
            key: String,
            #[serde(default)]
            value: String,
        }
        #[derive(Deserialize)]
        struct Range {
            #[serde(default)]
            kvs: Vec<Entry>,
        }
        let [start, end] = [start, end].map(|key| BASE64_STANDARD.encode(key));
        let request = json!({ "key": start, "range_end": end, "limit": limit });
        let range: Range = self.call_with_limit("/v3/kv/range", &request, MAX_RANGE_BYTES)?;
        let decode = |entry: Entry| {
            let key = String::from_utf8(BASE64_STANDARD.decode(entry.key)?)?;
            Ok((key, BASE64_STANDARD.decode(entry.value)?))
        };
        range.kvs.into_iter().map(decode).collect()
    }

    /// Whether the member can serve a linearizable read, which needs a quorum. A learner cannot.
    pub fn is_healthy(&self) -> bool {
        let range = json!({ "key": BASE64_STANDARD.encode("health") });
        let read = || {
            let response = self.call::<IgnoredAny>("/v3/kv/range", &range);
            response.map_err(|error| match error.downcast_ref() {
                Some(RpcError {
                    code: UNAVAILABLE,
                    message,
                }) if message != NOT_SUPPORTED_FOR_LEARNER => RetryError::transient(error),
                _ => RetryError::Final(error),
            })
        };
        match poll_until_ready(HEALTH_RETRY_TIMEOUT, read) {
            Ok(_) => true,
            // A quorum must not go unnoticed, because a restore is only allowed without one.
            Err(error) => {
                error.is::<GatewayUnavailable>() && self.passes_health_endpoint(EXCEPT_NOSPACE)
            }
        }
    }

    /// Asks `/health`, which works without the gateway. That endpoint is only the fallback because
    /// it also fails on an alarm that `query` does not exclude, when the cluster still has its
    /// quorum.
    fn passes_health_endpoint(&self, query: &str) -> bool {
        self.client_url
            .join(&format!("/health{query}"))
            .is_ok_and(|url| {
                let reply = self
                    .fetcher
                    .exchange_any_status(&Request::get(&url), MAX_RESPONSE_BYTES);
                reply.is_ok_and(|reply| reply.status.is_success())
            })
    }

    /// Returns the cluster's alarms. Without the gateway, only NOSPACE can be recognised, and any
    /// other alarm makes `is_healthy` fail.
    pub fn alarms(&self) -> Result<Vec<Alarm>> {
        match self.status() {
            Err(error) if error.is::<GatewayUnavailable>() => {
                let is_full =
                    !self.passes_health_endpoint("") && self.passes_health_endpoint(EXCEPT_NOSPACE);
                Ok(Vec::from_iter(is_full.then_some(Alarm {
                    kind: EtcdAlarm::NoSpace,
                    member_id: 0,
                })))
            }
            status => Ok(status?.alarms()),
        }
    }

    /// Disarms an alarm, and retries while etcd is busy. An alarm that is not raised is no error.
    pub fn disarm(&self, alarm: Alarm) -> Result<()> {
        let (id, name) = (alarm.member_id.to_string(), alarm.kind.name());
        let body = json!({ "action": "DEACTIVATE", "memberID": id, "alarm": name });
        poll_until_ready(DISARM_TIMEOUT, || {
            let response = self.call::<IgnoredAny>("/v3/maintenance/alarm", &body);
            response.map(drop).map_err(RetryError::transient)
        })
    }

    /// Returns the quota that the member is running with. Before etcd 3.6, only its metrics tell.
    /// A member whose quota is turned off counts as having the default one.
    pub fn quota(&self) -> Result<u64> {
        let request = Request::get(&self.client_url.join("/metrics")?);
        let reply = self.fetcher.exchange(&request, MAX_METRICS_BYTES)?;
        let metrics = String::from_utf8(reply.success()?)?;
        let quota: f64 = metrics
            .lines()
            .find_map(|line| line.strip_prefix(QUOTA_METRIC)?.parse().ok())
            .context("etcd's metrics do not give its quota")?;
        Ok(match quota as u64 {
            0 => DEFAULT_QUOTA_BYTES,
            bytes => bytes,
        })
    }

    /// Returns a gateway that waits long enough for `compact` and `defragment`.
    pub fn for_maintenance(self) -> Self {
        self.with_stall_limit(MAINTENANCE_TIMEOUT)
    }

    /// Returns a gateway that waits `limit` for each answer.
    pub fn with_stall_limit(self, limit: Duration) -> Self {
        Self {
            fetcher: self.fetcher.with_stall_limit(limit),
            ..self
        }
    }

    /// Returns a key's value in this member's own copy, which may be out of date.
    pub fn local_value(&self, key: &str) -> Result<Option<String>> {
        let body = json!({ "key": BASE64_STANDARD.encode(key), "serializable": true });
        let range: Value = self.call("/v3/kv/range", &body)?;
        let decode = |entry: &Value| {
            let bytes = BASE64_STANDARD.decode(entry["value"].as_str().unwrap_or_default())?;
            Ok(String::from_utf8(bytes)?)
        };
        range["kvs"].get(0).map(decode).transpose()
    }

    /// Sets a key if its value is still `old`, or if it is still missing and `old` is `None`.
    /// Returns whether it was set.
    pub fn compare_and_put(&self, key: &str, old: Option<&str>, new: &str) -> Result<bool> {
        let [key, new] = [key, new].map(|text| BASE64_STANDARD.encode(text));
        let is_unchanged = match old {
            Some(old) => {
                json!({ "key": key, "target": "VALUE", "value": BASE64_STANDARD.encode(old) })
            }
            None => json!({ "key": key, "target": "CREATE", "create_revision": "0" }),
        };
        let put = json!({ "request_put": { "key": key, "value": new } });
        let body = json!({ "compare": [is_unchanged], "success": [put] });
        Ok(self.call::<Value>("/v3/kv/txn", &body)?["succeeded"] == true)
    }

    /// Drops the cluster's history before `revision`, and waits until this member has done so. The
    /// member also waits if another member was already asked for the same compaction.
    pub fn compact(&self, revision: u64) -> Result<()> {
        let body = json!({ "revision": revision.to_string(), "physical": true });
        let is_repeated = |error: &RpcError| error.message == ALREADY_COMPACTED;
        match self.call::<IgnoredAny>("/v3/kv/compaction", &body) {
            Err(error) if error.downcast_ref().is_some_and(is_repeated) => Ok(()),
            response => response.map(drop),
        }
    }

    pub fn defragment(&self) -> Result<()> {
        self.call::<IgnoredAny>("/v3/maintenance/defragment", &json!({}))
            .map(drop)
    }

    /// Makes another member the leader. Only the leader accepts this.
    pub fn move_leader(&self, successor_id: u64) -> Result<()> {
        let body = json!({ "targetID": successor_id.to_string() });
        self.call::<IgnoredAny>("/v3/maintenance/transfer-leadership", &body)
            .map(drop)
    }

    pub fn status(&self) -> Result<MemberStatus> {
        self.call("/v3/maintenance/status", &json!({}))
    }

    pub fn members(&self) -> Result<Vec<Member>> {
        #[derive(Deserialize)]
        struct MemberList {
            members: Vec<Member>,
        }
        // etcd 3.4 does not know the field `linearizable`, and ignores it.
        let body = json!({ "linearizable": true });
        let list: MemberList = self.call("/v3/cluster/member/list", &body)?;
        Ok(list.members)
    }

    pub fn add_learner(&self, peer_url: &str) -> Result<()> {
        let body = json!({ "peerURLs": [peer_url], "isLearner": true });
        self.call::<IgnoredAny>("/v3/cluster/member/add", &body)
            .map(drop)
    }

    pub fn remove_member(&self, id: u64) -> Result<()> {
        let body = json!({ "ID": id.to_string() });
        self.call::<IgnoredAny>("/v3/cluster/member/remove", &body)
            .map(drop)
    }

    pub fn promote_learner(&self, id: u64) -> Result<Promotion> {
        let body = json!({ "ID": id.to_string() });
        promotion(self.call("/v3/cluster/member/promote", &body))
    }
}

fn promotion(response: Result<IgnoredAny>) -> Result<Promotion> {
    let Err(error) = response else {
        return Ok(Promotion::Promoted);
    };
    match error.downcast_ref() {
        Some(RpcError {
            code: FAILED_PRECONDITION,
            message,
        }) if message == LEARNER_NOT_READY => Ok(Promotion::NotCaughtUp),
        _ => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gateway_that_cannot_reach_its_member_is_not_taken_for_a_lost_quorum() {
        let is_gateway_failure = |message: &str| {
            let body = json!({ "code": UNAVAILABLE, "message": message }).to_string();
            let response = parse_response::<IgnoredAny>(Status(503), body.as_bytes());
            response.unwrap_err().is::<GatewayUnavailable>()
        };
        assert!(is_gateway_failure(
            "connection error: desc = \"transport: bad certificate\""
        ));
        assert!(!is_gateway_failure("etcdserver: no leader"));
        assert!(!is_gateway_failure(NOT_SUPPORTED_FOR_LEARNER));
    }

    #[test]
    fn member_ids_keep_all_64_bits_as_strings_and_as_numbers() {
        for body in [
            r#"{"ID":"18446744073709551615","peerURLs":["a"],"isLearner":true}"#,
            r#"{"id":18446744073709551615,"peerURLs":["a"],"isLearner":true}"#,
        ] {
            let member: Member = parse_response(Status(200), body.as_bytes()).unwrap();
            assert!(member.id == u64::MAX && member.is_learner && !member.has_started());
        }
        assert!(parse_response::<Member>(Status(200), br#"{"ID":"-1"}"#).is_err());
    }

    #[test]
    fn only_a_learner_that_is_behind_is_worth_another_promotion() {
        let promote = |status, body: Value| {
            promotion(parse_response(Status(status), body.to_string().as_bytes()))
        };
        // etcd 3.4 and 3.5 repeat the message as `error`, and 3.6 does not.
        let message = LEARNER_NOT_READY;
        for body in [
            json!({ "error": message, "message": message, "code": 9 }),
            json!({ "code": 9, "message": message }),
        ] {
            assert_eq!(promote(400, body).unwrap(), Promotion::NotCaughtUp);
        }
        let message = "etcdserver: can only promote a learner member";
        let error = promote(400, json!({ "code": 9, "message": message })).unwrap_err();
        assert_eq!(error.to_string(), message);
        assert_eq!(promote(200, json!({})).unwrap(), Promotion::Promoted);
    }

    #[test]
    fn an_answer_without_a_grpc_status_means_that_the_gateway_is_unavailable() {
        for (status, body) in [(404, "404 page not found"), (400, "CommonName of client")] {
            let error = parse_response::<IgnoredAny>(Status(status), body.as_bytes()).unwrap_err();
            assert!(error.is::<GatewayUnavailable>(), "{error}");
        }
    }
}
