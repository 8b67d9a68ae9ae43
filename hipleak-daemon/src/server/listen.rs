//! Reads the listen address and takes the port.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};

use anyhow::anyhow;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// Socket buffers count against the daemon's memory limit, and by default grow to megabytes.
const SEND_BUFFER: usize = 64 * 1024;
const RECEIVE_BUFFER: usize = 16 * 1024;
const BACKLOG: i32 = 1024;

/// Parses `--web.listen-address`: `IP:PORT`, `localhost:PORT`, or `:PORT` for every interface.
pub fn parse_listen_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let address = match text.rsplit_once(':') {
        Some(("", port)) => format!("[::]:{port}"),
        Some((host, port)) if host.eq_ignore_ascii_case("localhost") => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    address.parse().map_err(|_| {
        "expected an IP address and a port up to 65535, such as 127.0.0.1:10477 or [::1]:10477, \
         or :10477 for every interface"
            .to_owned()
    })
}

/// Takes the port, or says why not and what to do.
pub fn bind(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = match listen(address) {
        // "Every interface" also has to work on a kernel without IPv6.
        Err(Errno::AFNOSUPPORT) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            listen((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        other => other,
    };
    listener.map_err(|errno| {
        let cause = match errno {
            Errno::ADDRINUSE => format!(
                "the address is already in use. Stop the program that has it \
                 (`ss -ltnp sport = :{}` names it), or choose another port",
                address.port()
            ),
            Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT => {
                "this host has no such address. Choose one of its own".to_owned()
            }
            Errno::ACCESS => "permission denied. Choose a port above 1023".to_owned(),
            other => format!("{other}. Choose another address"),
        };
        anyhow!("cannot listen on {address}: {cause} with --web.listen-address")
    })
}

fn listen(address: SocketAddr) -> Result<TcpListener, Errno> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
    if address.is_ipv6() {
        sockopt::set_ipv6_v6only(&socket, false)?;
    }
    // Accepted connections inherit these.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER)?;
    sockopt::set_socket_recv_buffer_size(&socket, RECEIVE_BUFFER)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_are_read_as_exporters_write_them() {
        for (text, address) in [
            (":10477", "[::]:10477"),
            ("LocalHost:0", "127.0.0.1:0"),
            (" 127.0.0.1:10477\r", "127.0.0.1:10477"),
            ("[::1]:80", "[::1]:80"),
        ] {
            assert_eq!(parse_listen_address(text).unwrap().to_string(), address);
        }
        for text in ["", ":", "10477", "127.0.0.1", ":65536", "gpu7:1", "::1:80"] {
            let error = parse_listen_address(text).unwrap_err();
            assert!(error.contains("such as 127.0.0.1:10477"), "{text}: {error}");
        }
    }

    #[test]
    fn a_taken_port_is_named_with_the_fix() {
        let first = bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = first.local_addr().unwrap();
        let error = bind(address).unwrap_err().to_string();
        for part in [&address.to_string(), "in use", "--web.listen-address"] {
            assert!(error.contains(part), "{error}");
        }
    }
}
