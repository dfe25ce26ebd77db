from flask import Flask, send_file
from ledger import credit, endless, locks

from userlock import read_only
from userlock.integrations.flask import FlaskUserLock

app = Flask(__name__)
FlaskUserLock(locks, user=lambda: 1024).init_app(app)
app.add_url_rule("/stream", "stream", endless)
app.add_url_rule("/file", "file", lambda: send_file(__file__))
app.add_url_rule("/locked", "locked", lambda: credit("locked") or "ok")
app.add_url_rule("/unlocked", "unlocked", read_only(lambda: credit("unlocked") or "ok"))
