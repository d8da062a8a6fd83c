//! Headless Chromium, driven through chromedriver's WebDriver API.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use reqwest::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Port, Process, Request, eventually, eventually_eq, eventually_some, in_time, tool};

/// WebDriver's characters for the keys that type none.
pub mod key {
    pub const ENTER: &str = "\u{e007}";
    pub const ESCAPE: &str = "\u{e00c}";
    pub const TAB: &str = "\u{e004}";
    pub const UP: &str = "\u{e013}";
    pub const DOWN: &str = "\u{e015}";
    pub const END: &str = "\u{e010}";
}

/// A headless Chromium session, and the chromedriver process behind it.
pub struct Browser {
    session: String,
    client: Client,
    _driver: Process,
    _port: Port,
    _folder: TempDir,
}

impl Browser {
    /// A name for 127.0.0.1 that the browser takes for another host, and so for no secure context.
    pub const REMOTE_HOST: &str = "edge.test";

    pub async fn open(url: &str) -> Self {
        Self::open_with(url, &["--disable-quic"]).await
    }

    /// Starts Chromium with these flags, and with QUIC on.
    pub async fn open_with(url: &str, flags: &[&str]) -> Self {
        let (port, folder) = (Port::reserve(), tempfile::tempdir().unwrap());
        let mut command = Command::new(tool("chromedriver"));
        command
            .arg(format!("--port={}", port.number()))
            .env("TMPDIR", folder.path());
        let mut driver = Process::spawn(command);
        eventually("chromedriver to listen", async || {
            driver.assert_running();
            driver.log().contains("started successfully")
        })
        .await;

        let mut args = vec![
            "--headless",
            "--window-size=1440,1000",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--host-resolver-rules=MAP edge.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            // Chromium ends when this pipe closes, so it never outlives the driver.
            "--remote-debugging-pipe",
        ];
        args.extend(flags);
        let is_root = folder.path().metadata().unwrap().uid() == 0;
        args.extend(is_root.then_some("--no-sandbox"));
        let options = json!({"goog:chromeOptions": {"binary": tool("chromium"), "args": args}});
        let mut browser = Self {
            session: format!("http://{}/session", port.address()),
            client: super::client(),
            _driver: driver,
            _port: port,
            _folder: folder,
        };
        let created = browser
            .post("", json!({"capabilities": {"alwaysMatch": options}}))
            .await
            .unwrap();
        browser.session += &format!("/{}", created["sessionId"].as_str().unwrap());
        browser.visit(url).await;
        browser
    }

    async fn post(&self, path: &str, body: Value) -> Result<Value, Value> {
        let request = self
            .client
            .post(format!("{}{path}", self.session))
            .json(&body);
        let response = in_time("chromedriver", request.send()).await.unwrap();
        let succeeded = response.status().is_success();
        let value = response.json::<Value>().await.unwrap()["value"].take();
        if succeeded { Ok(value) } else { Err(value) }
    }

    pub async fn visit(&self, url: &str) {
        self.post("/url", json!({"url": url})).await.unwrap();
    }

    /// The handle of the tab that the other methods act on.
    pub async fn tab(&self) -> Value {
        let request = self.client.get(format!("{}/window", self.session));
        request.reply().await.success().json()["value"].take()
    }

    /// Opens `url` in a new tab, switches to that tab, and returns its handle.
    pub async fn open_tab(&self, url: &str) -> Value {
        let opened = self.post("/window/new", json!({"type": "tab"})).await;
        let tab = opened.unwrap()["handle"].take();
        self.switch_to(&tab).await;
        self.visit(url).await;
        tab
    }

    pub async fn switch_to(&self, tab: &Value) {
        self.post("/window", json!({"handle": tab})).await.unwrap();
    }

    pub async fn close_tab(&self) {
        let request = self.client.delete(format!("{}/window", self.session));
        request.reply().await.success();
    }

    pub async fn reload(&self) {
        self.post("/refresh", json!({})).await.unwrap();
    }

    /// Gives the page this width in pixels. A window cannot be made as narrow as a phone.
    pub async fn resize(&self, width: u32) {
        let screen =
            json!({"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false});
        let command = json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": screen});
        self.post("/goog/cdp/execute", command).await.unwrap();
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        let script = json!({"script": format!("return {expression}"), "args": []});
        self.post("/execute/sync", script).await.unwrap()
    }

    pub async fn count(&self, selector: &str) -> Value {
        self.evaluate(&format!(
            "document.querySelectorAll({}).length",
            json!(selector)
        ))
        .await
    }

    pub async fn wait_for_count(&self, selector: &str, count: usize) {
        eventually_eq(selector, async || self.count(selector).await, count).await;
    }

    /// Returns the text that the elements show, with single spaces for all white space.
    pub async fn text(&self, selector: &str) -> String {
        let all = format!(
            "[...document.querySelectorAll({})].map(e => e.innerText).join(' ')",
            json!(selector)
        );
        let text = self.evaluate(&all).await;
        text.as_str()
            .unwrap()
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub async fn wait_for_text(&self, selector: &str, part: &str) {
        let found = async || {
            let text = self.text(selector).await;
            if text.contains(part) {
                part.to_owned()
            } else {
                text
            }
        };
        eventually_eq(selector, found, part).await;
    }

    /// Clicks the button with this text or label, once it can be clicked.
    pub async fn click(&self, label: &str) {
        let path = format!("//button[not(@disabled)][.='{label}' or @aria-label='{label}']");
        self.act(json!({"using": "xpath", "value": path}), "click", json!({}))
            .await;
    }

    pub async fn fill(&self, selector: &str, text: &str) {
        let field = json!({"using": "css selector", "value": selector});
        self.act(field.clone(), "clear", json!({})).await;
        self.act(field, "value", json!({"text": text})).await;
    }

    async fn act(&self, locator: Value, action: &str, body: Value) {
        eventually_some(&format!("{action} on {locator}"), async || {
            let found = self.post("/element", locator.clone()).await.ok()?;
            let id = found.as_object()?.values().next()?.as_str()?;
            self.post(&format!("/element/{id}/{action}"), body.clone())
                .await
                .ok()
        })
        .await;
    }

    /// Types wherever the focus is.
    pub async fn press(&self, keys: &[&str]) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        let strokes: Vec<_> = keys.concat().chars().flat_map(stroke).collect();
        let actions = json!({"actions": [{"type": "key", "id": "keyboard", "actions": strokes}]});
        self.post("/actions", actions).await.unwrap();
    }

    /// Errors in the console since the last call: exceptions, failed loads and what the policy blocked.
    pub async fn errors(&self) -> Vec<Value> {
        let log = self
            .post("/se/log", json!({"type": "browser"}))
            .await
            .unwrap();
        let entries = log.as_array().unwrap().iter();
        entries
            .filter(|entry| entry["level"] == "SEVERE")
            .cloned()
            .collect()
    }
}
