//! The methods that open a connection: the login, the limits and the virtual host.

use bytes::{BufMut, BytesMut};

use super::exception::{COMMAND_INVALID, Exception, NOT_ALLOWED, SYNTAX_ERROR};
use super::frames::{MAX_FRAME_BYTES, MIN_FRAME_BYTES, put_method, put_plain};
use super::methods::{self as id, MethodId, malformed, reply_to, text};
use crate::auth::Credentials;
use crate::catalog::Right;
use crate::catalog::queues::{QueueUser, namespace_of};
use crate::format::amqp::table::{
    Reader, Table, Value, put_long_string, put_short_string, table_of,
};
use crate::protocol::session::{Action, Context, Step};
use crate::types::NamespaceName;

pub const MAX_CHANNELS: u16 = 2047;
const HEARTBEAT_S: u16 = 60;
const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Header,
    Login,
    Tune,
    VirtualHost,
    Open,
}

/// What the handshake has settled.
pub struct Terms {
    pub stage: Stage,
    pub namespace: NamespaceName,
    pub user: QueueUser,
    /// The name that the client's messages may have as their user id.
    pub user_name: String,
    /// The user name that the client gave, with which it also renews its secret.
    login_name: String,
    pub max_channel: u16,
    pub max_frame_bytes: usize,
    /// Zero without heartbeats.
    pub heartbeat_ms: u64,
    pub takes_cancels: bool,
    pub takes_blocking: bool,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            stage: Stage::Header,
            namespace: NamespaceName::public_default(),
            user: QueueUser { host: Default::default(), connection: Some(fastrand::u64(..)) },
            user_name: String::new(),
            login_name: String::new(),
            max_channel: MAX_CHANNELS,
            max_frame_bytes: MAX_FRAME_BYTES,
            heartbeat_ms: 0,
            takes_cancels: false,
            takes_blocking: false,
        }
    }
}

/// A password is a token if its user name is empty, as with RabbitMQ's OAuth 2 clients, or is `token`.
fn credentials(user: &str, password: &[u8]) -> Option<Credentials> {
    let password = str::from_utf8(password).ok()?.to_owned();
    Some(match user {
        "" | "token" => Credentials::Token(password),
        _ => Credentials::Password { user: user.into(), password },
    })
}

impl Terms {
    pub fn start(&mut self, cx: &mut Context<'_>) {
        let capabilities = table_of(CAPABILITIES.map(|name| (name, Value::Bool(true))));
        let properties = table_of([
            ("capabilities", Value::Table(Table(&capabilities))),
            ("cluster_name", Value::Text(cx.settings.cluster.as_bytes())),
            ("product", Value::Text(b"Geminga")),
            ("version", Value::Text(env!("CARGO_PKG_VERSION").as_bytes())),
            ("platform", Value::Text(b"Rust")),
        ]);
        let external = if cx.driver.is_secure() { " EXTERNAL" } else { "" };
        put_method(cx.out.headers(), 0, id::CONNECTION_START, |out| {
            out.put_slice(&[0, 9]);
            put_long_string(out, &properties);
            put_long_string(out, format!("PLAIN AMQPLAIN ANONYMOUS{external}").as_bytes());
            put_long_string(out, b"en_US");
        });
        self.stage = Stage::Login;
    }

    /// Handles a method of the connection, other than its close.
    pub fn handle(
        &mut self,
        method: MethodId,
        mut reader: Reader<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Step, Exception> {
        let log_in = |credentials| Step::LogIn { credentials, may_change_role: false };
        match (self.stage, method) {
            (Stage::Login, id::CONNECTION_START_OK) => self.read_login(&mut reader).map(log_in),
            (Stage::Tune, id::CONNECTION_TUNE_OK) => self.tune(&mut reader).map(|()| Step::Done),
            (Stage::VirtualHost, id::CONNECTION_OPEN) => {
                self.open(&text(&mut reader).ok_or_else(malformed)?, cx).map(|()| Step::Done)
            }
            (Stage::Open, id::CONNECTION_UPDATE_SECRET) => reader
                .long_string()
                .and_then(|secret| credentials(&self.login_name, secret))
                .map(log_in)
                .ok_or_else(malformed),
            _ => Err(COMMAND_INVALID.because("the connection does not expect this method now")),
        }
    }

    fn read_login(&mut self, reader: &mut Reader<'_>) -> Result<Credentials, Exception> {
        let mut read = || Some((reader.table()?, text(reader)?, reader.long_string()?));
        let (properties, mechanism, response) = read().ok_or_else(malformed)?;
        if let Some(Value::Table(capabilities)) = properties.get("capabilities") {
            let has = |name| capabilities.get(name) == Some(Value::Bool(true));
            (self.takes_cancels, self.takes_blocking) =
                (has("consumer_cancel_notify"), has("connection.blocked"));
        }
        let pair = match mechanism.as_str() {
            "EXTERNAL" => return Ok(Credentials::Certificate),
            "ANONYMOUS" => return Ok(Credentials::None),
            "PLAIN" => {
                let mut parts = response.splitn(3, |byte| *byte == 0).skip(1);
                parts.next().zip(parts.next())
            }
            "AMQPLAIN" => {
                let field = |name| Table(response).get(name)?.as_text();
                field("LOGIN").zip(field("PASSWORD"))
            }
            _ => return Err(COMMAND_INVALID.because("unknown authentication mechanism")),
        };
        let found = pair.and_then(|(user, password)| {
            self.user_name = str::from_utf8(user).ok()?.into();
            self.login_name.clone_from(&self.user_name);
            credentials(&self.user_name, password)
        });
        found.ok_or_else(|| {
            SYNTAX_ERROR.because(format!("the credentials are not in the form of {mechanism}"))
        })
    }

    /// Call when the client's credentials have been accepted.
    pub fn handle_login(&mut self, cx: &mut Context<'_>) {
        if !cx.principal.role.is_empty() {
            self.user_name.clone_from(&cx.principal.role);
        }
        if self.stage == Stage::Open {
            return put_plain(cx.out, 0, reply_to(id::CONNECTION_UPDATE_SECRET));
        }
        put_method(cx.out.headers(), 0, id::CONNECTION_TUNE, |out| {
            out.put_u16(MAX_CHANNELS);
            out.put_u32(MAX_FRAME_BYTES as u32);
            out.put_u16(HEARTBEAT_S);
        });
        self.stage = Stage::Tune;
    }

    /// A limit of zero means the broker's own.
    fn tune(&mut self, reader: &mut Reader<'_>) -> Result<(), Exception> {
        let mut read = || Some((reader.u16()?, reader.u32()? as usize, reader.u16()?));
        let (channels, frame_bytes, heartbeat_s) = read().ok_or_else(malformed)?;
        self.max_channel = if channels == 0 { MAX_CHANNELS } else { channels };
        self.max_frame_bytes = if frame_bytes == 0 { MAX_FRAME_BYTES } else { frame_bytes };
        if self.max_channel > MAX_CHANNELS
            || !(MIN_FRAME_BYTES..=MAX_FRAME_BYTES).contains(&self.max_frame_bytes)
        {
            return Err(NOT_ALLOWED.because(format!(
                "channel_max may be at most {MAX_CHANNELS}, and frame_max must be from {MIN_FRAME_BYTES} to {MAX_FRAME_BYTES}"
            )));
        }
        self.heartbeat_ms = u64::from(heartbeat_s) * 1000;
        self.stage = Stage::VirtualHost;
        Ok(())
    }

    fn open(&mut self, virtual_host: &str, cx: &mut Context<'_>) -> Result<(), Exception> {
        // The reply is the same whether or not another tenant's namespace exists.
        let is_open_to = |namespace: &NamespaceName| {
            cx.catalog.namespace(namespace).is_ok()
                && cx.catalog.has_any_right_in(cx.principal, namespace)
        };
        let Some(namespace) = namespace_of(virtual_host).ok().filter(is_open_to) else {
            let denied = cx.catalog.authorize(cx.principal, Right::Operate).err();
            let name = virtual_host.escape_debug();
            let message = format!(
                "vhost {name} not found, or the user has no grant in it; a vhost is a namespace"
            );
            cx.actions.extend(denied.map(|refusal| {
                Action::Audit(crate::types::Refusal { message: message.clone(), ..refusal })
            }));
            return Err(NOT_ALLOWED.because(message));
        };
        cx.catalog.check_not_outside()?;
        self.user.host = cx.catalog.host(cx.settings.started_ms);
        self.namespace = namespace.clone();
        self.stage = Stage::Open;
        cx.act(Action::Enter(namespace));
        Ok(())
    }
}

pub fn put_open_ok(out: &mut BytesMut) {
    put_method(out, 0, reply_to(id::CONNECTION_OPEN), |out| put_short_string(out, b""));
}
