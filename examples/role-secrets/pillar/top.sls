# A role is a service account: only somebody who may act as that account can give it to a VM.
base:
  'bootstrap:service_account:db@acme-prod.iam.gserviceaccount.com':
    - match: pillar_exact
    - db
  'bootstrap:service_account:web@acme-prod.iam.gserviceaccount.com':
    - match: pillar_exact
    - web
