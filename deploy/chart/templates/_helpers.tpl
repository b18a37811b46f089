{{- define "dnsdrop.selector" -}}
app.kubernetes.io/name: dnsdrop
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "dnsdrop.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "dnsdrop.selector" . | nindent 2 }}
{{- end }}
