"""nginx on loopback, which ends TLS and spreads the requests over some servers."""

import shutil
from contextlib import contextmanager

import trustme

from fraudstream.sandbox.servers import NoServers, Server

_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {}
http {
  access_log off;
  client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
  upstream consoles { %s }
  server {
    listen 127.0.0.1:%d ssl;
    ssl_certificate server.pem; ssl_certificate_key server.pem;
    client_max_body_size 51m;
    location / {
      proxy_pass http://consoles;
      proxy_set_header Host $http_host;
      proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
      proxy_set_header X-Forwarded-Proto $scheme;
    }
  }
}
"""


@contextmanager
def tls_proxy(folder, port, addresses):
    """Yields the authority that issued the proxy's certificate."""
    if not (program := shutil.which("nginx")):
        raise NoServers("nginx is not on PATH: run `make programs`")
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    (folder / "nginx.conf").write_text(_CONFIG % (" ".join(f"server {each};" for each in addresses), port))
    proxy = Server("nginx", folder, port, [program, "-e", "stderr", "-p", folder, "-c", folder / "nginx.conf"])
    proxy.start()
    try:
        yield authority
    finally:
        proxy.kill()
