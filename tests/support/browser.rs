//! Headless Chromium, driven through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Stdio};

use base64::prelude::*;
use serde_json::{Value, json};

use super::{Sandbox, eventually};

pub struct Browser {
    chromium: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    calls: u32,
    /// Exceptions, and breaches of the page's own policy.
    pub complaints: Vec<Value>,
}

impl Sandbox {
    pub fn browse(&self, url: &str) -> Browser {
        let mut command = self.command(
            "exec timeout 600 chromium --headless --no-sandbox --disable-gpu --disable-dev-shm-usage --disable-background-networking \
             --remote-debugging-pipe --user-data-dir=/run/chromium 3<&0 4>&1 </dev/null &>chromium.log",
        );
        let mut chromium = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut browser = Browser {
            answers: BufReader::new(chromium.stdout.take().unwrap()),
            chromium,
            session: Value::Null,
            calls: 0,
            complaints: Vec::new(),
        };
        let tab = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let wanted = json!({"targetId": tab["targetId"], "flatten": true});
        browser.session = browser.call("Target.attachToTarget", wanted)["sessionId"].take();
        browser.call("Runtime.enable", json!({}));
        browser.call("Log.enable", json!({}));
        browser.call(
            "Emulation.setFocusEmulationEnabled",
            json!({"enabled": true}),
        );
        browser.call("Page.navigate", json!({"url": url}));
        browser
    }
}

impl Browser {
    pub fn call(&mut self, method: &str, parameters: Value) -> Value {
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": parameters});
        if !self.session.is_null() {
            call["sessionId"] = self.session.clone();
        }
        write!(self.chromium.stdin.as_ref().unwrap(), "{call}\0").unwrap();
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).unwrap();
            assert_eq!(bytes.pop(), Some(0), "chromium has ended");
            let mut message: Value = serde_json::from_slice(&bytes).unwrap();
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].take();
            }
            if message["method"] == "Runtime.exceptionThrown"
                || message["params"]["entry"]["source"] == "security"
            {
                self.complaints.push(message);
            }
        }
    }

    /// Null if it throws.
    pub fn value(&mut self, script: &str) -> Value {
        let call = json!({"expression": script, "returnByValue": true, "awaitPromise": true});
        self.call("Runtime.evaluate", call)["result"]["value"].take()
    }

    #[track_caller]
    pub fn until(&mut self, script: &str) {
        eventually(script, || (self.value(script) == true).then_some(()));
    }

    /// A named key with its code, or a letter with 0.
    pub fn press(&mut self, key: &str, code: u8) {
        let text = match code {
            0 => key,
            13 => "\r",
            _ => "",
        };
        for kind in ["keyDown", "keyUp"] {
            let event =
                json!({"type": kind, "key": key, "text": text, "windowsVirtualKeyCode": code});
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn type_text(&mut self, text: &str) {
        text.chars()
            .for_each(|letter| self.press(&letter.to_string(), 0));
    }

    /// Waits until an element is wholly on the screen, is not covered, and contains `text`.
    #[track_caller]
    pub fn sees(&mut self, selector: &str, text: &str) {
        self.until(&format!(
            "[...document.querySelectorAll({})].some(element => {{
                const box = element.getBoundingClientRect();
                const onTop = document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2);
                return box.top >= 0 && box.bottom <= innerHeight && element.contains(onTop)
                    && element.innerText.includes({});
            }})",
            json!(selector),
            json!(text)
        ));
    }

    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        self.until(&format!(
            "document.querySelector({}).click() ?? true",
            json!(selector)
        ));
    }

    /// Saves a screenshot as NAME.png, if GLOWPLUG_PICTURES names a folder for it.
    pub fn picture(&mut self, name: &str) {
        if let Some(folder) = std::env::var_os("GLOWPLUG_PICTURES") {
            let picture = self.call("Page.captureScreenshot", json!({}));
            let bytes = BASE64_STANDARD.decode(picture["data"].as_str().unwrap());
            let path = Path::new(&folder).join(format!("{name}.png"));
            std::fs::write(path, bytes.unwrap()).unwrap();
        }
    }

    pub fn resize(&mut self, width: u32, height: u32) {
        let screen = json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", screen);
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends when its pipe closes.
        drop(self.chromium.stdin.take());
        let _ = self.chromium.wait();
    }
}
