FROM python:3.14-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY broker broker
# The package's migrations and guest script are links to these.
COPY migrations migrations
COPY terraform/modules/guest/guest.sh terraform/modules/guest/
RUN python -m venv /opt/broker \
    && /opt/broker/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM python:3.14-slim
RUN useradd --uid 10001 --user-group --home-dir /var/lib/broker --shell /usr/sbin/nologin broker \
    && install -d -m 0700 -o broker -g broker /var/lib/broker
COPY --from=build /opt/broker /opt/broker
COPY --chmod=0644 deploy/healthcheck.py /opt/broker/
ENV PATH=/opt/broker/bin:$PATH
ENV BROKER_HOST=0.0.0.0
# By number, so that Kubernetes can tell that it is not root.
USER 10001:10001
# Every command finds broker.toml here, and SQLite keeps its database here.
WORKDIR /var/lib/broker
VOLUME /var/lib/broker
EXPOSE 8080
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s CMD ["python", "/opt/broker/healthcheck.py"]
ENTRYPOINT ["broker"]
CMD ["serve"]
