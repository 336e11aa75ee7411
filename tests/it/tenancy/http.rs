//! What keeps pages and strangers from the admin API.

use std::net::TcpStream;

use super::*;

#[test]
fn a_page_on_another_site_cannot_drive_a_broker_on_loopback() {
    let broker = Broker::start_with(1, &["--http-hosts", "Broker.internal"]);
    let own = format!("http://{}:{}", broker.host, broker.http_port);
    for (headers, status) in [
        (&[("origin", "https://evil.example")][..], 403),
        (&[("origin", "null")], 403),
        (&[("sec-fetch-site", "cross-site")], 403),
        (&[("sec-fetch-site", "same-site")], 403),
        (&[("host", "evil.example"), ("origin", "http://evil.example")], 403),
        (&[("host", "localhost.evil.example")], 403),
        (&[("origin", &own), ("sec-fetch-site", "same-origin")], 204),
        (&[("host", "localhost:1")], 204),
        (&[("host", "broker.internal")], 204),
    ] {
        assert_eq!(broker.http_with(headers, "PUT", "tenants/a", "").0, status, "{headers:?}");
        assert_eq!(broker.http("DELETE", "tenants/a", "").0, if status == 204 { 204 } else { 404 });
    }
}

#[test]
fn connections_that_say_nothing_do_not_keep_an_admin_out() {
    let broker = start_secured(1);
    let silent: Vec<_> = (0..300)
        .map(|_| TcpStream::connect((broker.host.as_str(), broker.http_port)).unwrap())
        .collect();
    assert_eq!(broker.ok("tenants list"), "public\n");
    // It has got in by their going early, and not by their timing out together.
    silent[250].set_nonblocking(true).unwrap();
    assert!(silent[250].peek(&mut [0]).is_err());
}
